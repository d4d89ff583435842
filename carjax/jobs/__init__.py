"""Whole jobs, from a config to a run folder: train, evaluate, sweep and audit."""
