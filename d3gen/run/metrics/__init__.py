"""Counts, throughput and cost of a run, and their text form."""
