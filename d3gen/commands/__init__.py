"""One module per command. Each has a function `command`, whose docstring and parameters are its help."""
