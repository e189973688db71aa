"""Measuring the engine on a fixed workload."""
