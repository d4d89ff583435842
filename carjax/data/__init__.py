"""Data sources, the table of examples that they return, and its splits and crops."""
