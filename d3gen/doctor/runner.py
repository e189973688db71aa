"""The checks in order. A model is fetched and loaded only if it fits."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from d3gen.config import Settings
from d3gen.doctor import system_checks as checks
from d3gen.doctor.quantization import check_quantization
from d3gen.doctor.results import CheckResult, SmokeTestResult
from d3gen.doctor.smoke_test import check_smoke_test, run_smoke_test
from d3gen.errors import InputError
from d3gen.evaluation.evaluator import Evaluator
from d3gen.kernels.backend import select_backend
from d3gen.kernels.validation import KernelError
from d3gen.models.checkpoint import Checkpoint
from d3gen.run.job import load_inputs
from d3gen.run.storage.revisions import pin_revisions
from d3gen.utils.devices import choose_device, choose_dtype, get_gpu_count

type Results = Iterator[CheckResult | SmokeTestResult]


def run_checks(settings: Settings, output_directory: Path, smoke_test: bool) -> Results:
    """Without `smoke_test` the settings name the demo teacher, which serves to check the kernels."""
    checkpoint = Checkpoint.open(pin_revisions(settings)[0].model, weights=False)
    yield checks.check_software()
    yield checks.check_disk(output_directory)
    yield checks.check_verifier()
    try:
        device = choose_device(settings.device)
    except InputError as error:
        if settings.device is not None:  # a bad --device is an input error
            raise
        yield CheckResult("device", "problem", str(error))
        return
    results = list(_check_devices(settings.device, device))
    yield from results
    if smoke_test and not _has_problem(results):
        results = [
            checks.check_memory(
                checkpoint, device, choose_dtype(settings.dtype, device), settings.quantization
            )
        ]
        if settings.model != "demo" and not Path(settings.model).expanduser().is_dir():
            results.append(checks.check_download(checkpoint))
        yield from results
    if not _has_problem(results):
        yield from _check_model(settings, device, smoke_test)


def _has_problem(results: list[CheckResult]) -> bool:
    return any(result.status == "problem" for result in results)


def _check_devices(requested: str | None, device: torch.device) -> Iterator[CheckResult]:
    if device.type == "cpu":
        yield checks.check_cpu(is_requested=requested == "cpu")
    else:  # those that generate would use: all of them, unless one is named
        for gpu in dict.fromkeys(choose_device(requested, rank) for rank in range(get_gpu_count())):
            yield from checks.check_gpu(gpu)


def _check_model(settings: Settings, device: torch.device, smoke_test: bool) -> Results:
    inputs = load_inputs(settings)
    try:
        evaluator = Evaluator(inputs)  # on a GPU, loading checks each Triton kernel
    except KernelError as error:
        yield CheckResult("kernels", "problem", str(error))
        return
    with closing(evaluator):
        if not select_backend(settings.kernels, device, evaluator.engine.dtype).uses_triton:
            yield CheckResult("kernels", "ok", "reference PyTorch")
        elif device.type == "cuda":
            yield CheckResult("kernels", "ok", f"Triton: each agrees with its reference on {settings.model}")
        else:
            yield CheckResult("kernels", "ok", "Triton, interpreted")
        if smoke_test:
            yield (result := run_smoke_test(evaluator))
            yield check_smoke_test(result)
    if settings.quantization:
        yield check_quantization(inputs, evaluator.prompts)
