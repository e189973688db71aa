"""The model families, the transformer that they share, and checkpoint reading and writing."""
