"""Decoding on SGLang. docs/sglang.md shows which process runs which module."""
