"""Files and hub datasets, to problems, to prompt ids."""
