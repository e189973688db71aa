"""The files of a run directory, and the rules for changing them."""
