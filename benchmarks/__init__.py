"""carjax and its peers, side by side on the same inputs, weights and cores."""
