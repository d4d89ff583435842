"""The jitted evaluation loop, and what each task makes of its results."""
