"""The default kernels, around cuBLAS for the dense GEMMs. These are the ones that have run on a GPU.

Delete this package once the fused kernels beside it have passed `make gpu-check` within 3% of their speed.
"""
