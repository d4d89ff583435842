"""Verification, or whether two feature vectors are of one class. It knows nothing of cars."""
