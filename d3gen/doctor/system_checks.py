"""Checks of the system. None of them loads a model."""

import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import torch

from d3gen.answers import check_answer
from d3gen.doctor.results import CheckResult
from d3gen.engine import memory
from d3gen.errors import D3genError, InputError
from d3gen.kernels import Quantization
from d3gen.models.checkpoint import Checkpoint
from d3gen.power.nvml import Sensor, to_nvml_uuid
from d3gen.utils.devices import get_free_bytes
from d3gen.utils.formatting import format_bytes

# 100,000 problems at 400 tokens each, about 40 bytes a token, kept in the parts and again in the merge.
RUN_BYTES = 100_000 * 400 * 40 * 2
MAX_USED_FRACTION = 0.1  # an idle GPU shows a few percent: the driver's reserve and our CUDA context


def check_software() -> CheckResult:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    message = f"Python {platform.python_version()}, torch {torch.__version__} ({build})"
    return CheckResult("software", "ok", f"{message}, transformers {version('transformers')}")


def check_cpu(is_requested: bool) -> CheckResult:
    message = f"the CPU, with {format_bytes(get_free_bytes(torch.device('cpu')))} of memory free"
    if is_requested:
        return CheckResult("device", "ok", message)
    advice = "That is enough for the demo. A released model needs an NVIDIA GPU to finish in useful time."
    return CheckResult("device", "warning", f"no GPU, so {message}", advice)


def check_gpu(device: torch.device) -> Iterator[CheckResult]:
    topic = f"GPU {device.index}"
    try:
        properties = torch.cuda.get_device_properties(device)
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        advice = "See nvidia-smi: another job may hold it. CUDA_VISIBLE_DEVICES can exclude it."
        yield CheckResult(topic, "problem", f"cannot be opened: {str(error).splitlines()[0]}", advice)
        return
    message = f"{properties.name}, compute capability {properties.major}.{properties.minor}, "
    message += f"{format_bytes(free)} free of {format_bytes(total)}"
    if properties.major < 8:
        advice = "The kernels and bfloat16 are meant for 8.0 or later. Use --kernels plain --dtype float16."
        yield CheckResult(topic, "warning", message, advice)
    elif total - free > MAX_USED_FRACTION * total:
        advice = "Something else is using it. See nvidia-smi, or exclude it from CUDA_VISIBLE_DEVICES."
        yield CheckResult(topic, "warning", message, advice)
    else:
        yield CheckResult(topic, "ok", message)
    yield check_sensor(f"NVML {device.index}", to_nvml_uuid(str(properties.uuid)))


def check_sensor(topic: str, uuid: str) -> CheckResult:
    with closing(Sensor(uuid)) as reader:
        watts, counter = reader.read_watts(), reader.read_counter_joules()
    if watts is None and counter is None:
        advice = "Runs will report energy as unknown. MIG slices and some containers hide the sensor."
        return CheckResult(topic, "warning", "no power or energy reading", advice)
    power = "no power reading" if watts is None else f"{watts:.0f} W"
    source = "integral of power" if counter is None else "counter"
    return CheckResult(topic, "ok", f"{power}; energy from the {source}")


def check_memory(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None
) -> CheckResult:
    try:
        memory.check_free_memory(checkpoint, device, dtype, quantization=quantization)
    except InputError as error:
        return CheckResult("memory", "problem", str(error))
    weights, free = memory.get_weight_bytes(checkpoint, dtype, quantization), get_free_bytes(device)
    arguments = checkpoint.model_config, dtype, free - weights, device.type
    is_paged = checkpoint.family.attention.uses_kv_cache
    max_num_seqs = (
        memory.estimate_max_num_seqs(*arguments) if is_paged else memory.plan_canvas_batch(*arguments)[0]
    )
    message = f"the weights take {format_bytes(weights)} of {format_bytes(free)} on {device}; "
    message += f"a batch of about {max_num_seqs} fits"
    if max_num_seqs < (16 if is_paged else 4):
        advice = "Speed comes from a large batch. Free some memory, or use a GPU with more."
        return CheckResult("memory", "warning", message, advice)
    return CheckResult("memory", "ok", message)


def check_download(checkpoint: Checkpoint) -> CheckResult:
    """For a hub id, whose cache directory may hold only the config and the tokenizer."""
    cached_bytes = sum(file.stat().st_size for file in checkpoint.directory.glob("*.safetensors"))
    missing = max(0, memory.get_weight_bytes(checkpoint, torch.bfloat16) - cached_bytes)
    free = shutil.disk_usage(checkpoint.directory).free
    message = f"{format_bytes(missing)} to download, and {format_bytes(free)} free at {checkpoint.directory}"
    if missing > free:
        return CheckResult("download", "problem", message, "Free some space, or move HF_HOME.")
    return CheckResult("download", "ok", message)


def check_disk(output_directory: Path) -> CheckResult:
    """Creates nothing, so it probes the nearest existing ancestor of `output_directory`."""
    output_directory = output_directory.expanduser().absolute()
    try:
        directory = next(path for path in (output_directory, *output_directory.parents) if path.exists())
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"d3gen")
    except OSError as error:
        return CheckResult("disk", "problem", f"cannot write to --out {output_directory}: {error.strerror}")
    free = shutil.disk_usage(directory).free
    message = f"{format_bytes(free)} free at {directory}"
    if free < RUN_BYTES:
        advice = f"100,000 problems need about {format_bytes(RUN_BYTES)}. Free some space, or change --out."
        return CheckResult("disk", "warning", message, advice)
    return CheckResult("disk", "ok", message)


def check_verifier() -> CheckResult:
    """This comparison needs math-verify, which a run starts lazily."""
    advice = "Reinstall it: pip install --force-reinstall math-verify"
    try:
        verdict = check_answer(r"\boxed{2\ln 3}", r"\ln 9")
    except D3genError as error:
        return CheckResult("checker", "problem", str(error), advice)
    if not verdict.correct:
        return CheckResult("checker", "problem", f"a correct answer gave {verdict.reason!r}", advice)
    return CheckResult("checker", "ok", "math-verify starts and answers")
