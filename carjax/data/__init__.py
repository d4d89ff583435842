"""Sources, the one table of examples that they yield, and the way from it to batches."""
