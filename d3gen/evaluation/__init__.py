"""Accuracy against speed, for models decoded at several thresholds."""
