"""The saved model, and what it does with anyone's photos."""
