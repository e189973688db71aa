"""The generation pipeline. Imports go storage < reading < metrics < job < operations < worker < launch."""
