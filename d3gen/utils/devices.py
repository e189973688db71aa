"""Device and dtype selection, and free memory."""

import psutil
import pynvml
import torch

from d3gen.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def get_gpu_count() -> int:
    """Visible GPUs. This creates no CUDA context."""
    return torch.cuda.device_count()


def choose_device(requested: str | torch.device | None, local_rank: int = 0) -> torch.device:
    """A GPU where there is one, assigned by local rank. Unusable GPUs raise instead of falling back."""
    is_auto = requested in (None, "auto")
    try:
        device = torch.device(requested if requested and not is_auto else "cuda")
    except RuntimeError:
        raise InputError(f"device {requested!r} is not cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise InputError(f"device {requested!r} is not cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        if reason := _diagnose_unusable_gpus():
            raise InputError(f"{reason}. To run on the CPU anyway, pass --device cpu")
        if is_auto:
            return torch.device("cpu")
        raise InputError(f"device {requested} was requested, and this machine has no NVIDIA GPU or driver")
    index = local_rank % get_gpu_count() if device.index is None else device.index
    if index >= get_gpu_count():
        raise InputError(f"device {requested} was requested, and only {get_gpu_count()} GPUs are visible")
    return torch.device("cuda", index)


def choose_dtype(requested: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if requested in (None, "auto"):
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    name = str(requested).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"dtype {requested!r} is not one of {', '.join(DTYPES)}")
    return DTYPES[name]


def get_free_bytes(device: torch.device, fraction: float = 1.0) -> int:
    """What this process may still allocate, given `fraction` of the device."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available * fraction)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * min(fraction, torch.cuda.get_per_process_memory_fraction(device))
    return int(min(free, allowed - torch.cuda.memory_reserved(device)))


def _diagnose_unusable_gpus() -> str | None:
    """None where NVML sees no GPU either."""
    try:
        pynvml.nvmlInit()
        try:
            count, driver = pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetCudaDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    if not count:
        return None
    prefix = f"NVML sees {count} GPU(s), but torch {torch.__version__} cannot use them"
    if torch.version.cuda is None:
        return f"{prefix}: it is a build without CUDA. Install a CUDA build of torch"
    if int(torch.version.cuda.split(".")[0]) > driver // 1000:
        return (
            f"{prefix}: it was built for CUDA {torch.version.cuda} and the driver supports "
            f"{driver // 1000}.{driver % 1000 // 10}. Install a torch built for that, or a newer driver"
        )
    return f"{prefix}: check CUDA_VISIBLE_DEVICES, and that the driver was not updated since the last boot"
