"""The Triton backend. docs/kernels.md has the rules that every kernel follows."""

import os

# The default up to Triton 3.9, which warns at each start unless the choice is made.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
