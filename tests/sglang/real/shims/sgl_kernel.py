"""Stands in for SGLang's compiled kernels, which it imports on any CPU and calls only on one with AMX."""


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def absent(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return absent
