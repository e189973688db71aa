import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from d3gen.errors import InputError
from d3gen.run.storage.output_paths import check_json_output
from d3gen.utils.atomic_io import format_json, write_json
from d3gen.utils.formatting import escape_controls
from d3gen.utils.hub import parse_hub_reference


def run_command(
    model: Annotated[str | None, Option(help="A checkpoint: a hub id, a directory or demo.")] = None,
    revision: Annotated[str | None, Option(help="A hub model's branch, tag or commit.")] = None,
    shape: Annotated[
        str | None,
        Option(
            help="Random weights: llada2-mini (the default on a GPU), cpu (on a CPU), "
            "sdar-8b, llada-8b or a config.json."
        ),
    ] = None,
    batch_sizes: Annotated[
        str | None,
        Option(
            help="'auto' is what fits. Default: 16,256,auto on a GPU (4,auto with full attention), "
            "1,8,32 on a CPU."
        ),
    ] = None,
    requests: Annotated[
        int | None,
        Option(
            min=1,
            max=10**6,
            help="Per batch size. Default: four batches on a GPU; one on a CPU or with full attention.",
        ),
    ] = None,
    equal_lengths: Annotated[bool, Option("--equal-lengths", help="Prompts of 128, answers of 256.")] = False,
    training: Annotated[
        bool, Option("--training", help="Time distill's LoRA step instead. Default batch: 16, or 1 on a CPU.")
    ] = False,
    engine: Annotated[Literal["native", "sglang"], Option(help="The inference engine.")] = "native",
    tensor_parallel: Annotated[int, Option(min=1, help="GPUs for SGLang.")] = 1,
    kernels: Annotated[Literal["auto", "plain", "triton"], Option(help="The kernel backend.")] = "auto",
    quantization: Annotated[Literal["int8"] | None, Option(help="8-bit weights and activations.")] = None,
    deterministic: Annotated[bool, Option("--deterministic", help="The batch-invariant kernels.")] = False,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    dtype: Annotated[str | None, Option(help="Default: bfloat16 on a GPU, float32 on a CPU.")] = None,
    memory_gib: Annotated[float | None, Option(min=1, help="A limit on GPU memory.")] = None,
    to: Annotated[Path | None, Option(help="Also write the JSON here, for d3gen report.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time the engine on a fixed workload, at several batch sizes."""
    if model and shape:
        raise InputError("give --model or --shape, not both")
    if revision and not (model and parse_hub_reference(model) == (model, None)):
        raise InputError("--revision needs --model with a hub id")
    model = f"{model}@{revision}" if revision else model
    if tensor_parallel > 1 and engine != "sglang":
        raise InputError("--tensor-parallel needs --engine sglang")
    if (quantization or deterministic) and (engine != "native" or training):
        raise InputError("--quantization and --deterministic need --engine native, and no --training")
    to = to and check_json_output(to, "bench", "sweep")
    sizes = _parse_batch_sizes(batch_sizes) if batch_sizes else None
    if training and (engine != "native" or to or requests or None in (sizes or [])):
        raise InputError("--training takes numeric --batch-sizes, and no --engine, --requests or --to")

    import torch

    from d3gen.bench.profiler import measure_gemm_rate
    from d3gen.bench.results import Results, format_sweep
    from d3gen.bench.runner import BenchmarkRunner
    from d3gen.bench.workload import create_decoding, read_shape
    from d3gen.engine.sglang.server_args import check_support
    from d3gen.models.checkpoint import Checkpoint
    from d3gen.utils.devices import choose_device, choose_dtype

    torch_device = choose_device(device)
    torch_dtype, on_gpu = choose_dtype(dtype, torch_device), torch_device.type == "cuda"
    name = model or shape or ("llada2-mini" if on_gpu else "cpu")
    architecture = Checkpoint.open(model) if model else read_shape(name)
    if engine == "sglang":
        check_support(architecture, create_decoding(architecture), tensor_parallel)
    hardware = f"CPU, {torch.get_num_threads()} threads"
    if on_gpu:
        torch.cuda.set_device(torch_device)
        properties = torch.cuda.get_device_properties(torch_device)
        hardware = properties.name
        if memory_gib:
            torch.cuda.set_per_process_memory_fraction(
                min(1.0, memory_gib * 2**30 / properties.total_memory), torch_device
            )

    rate = measure_gemm_rate(torch_device, torch_dtype)
    if training:
        from d3gen.bench.training_step import format_training_table, measure_training

        counts = [size for size in sizes or [16 if on_gpu else 1] if size]
        steps = measure_training(architecture, torch_device, torch_dtype, counts, rate)
        summary = {"model": name, "device": hardware, "matmul_tflops": rate / 1e12, "training": steps}
        print(format_json(summary) if json else f"{hardware}\n{format_training_table(steps)}")
        return
    sizes = sizes or [1, 8, 32]
    if on_gpu and not batch_sizes:
        sizes = [16, 256, None] if architecture.family.attention.uses_kv_cache else [4, None]
    runner = BenchmarkRunner(architecture, torch_device, torch_dtype, rate, sizes, requests, equal_lengths)
    points = []
    for point in (
        runner.run_native(kernels, quantization, deterministic)
        if engine == "native"
        else runner.run_sglang(kernels, tensor_parallel)
    ):
        print(f"batch {point.batch_size}: {point.tokens_per_second:,.1f} tokens/s", file=sys.stderr)
        points.append(point)
    label, dtype_name = name if model else f"{name} (random weights)", str(torch_dtype).removeprefix("torch.")
    result = Results(
        model=label,
        device=hardware,
        dtype=dtype_name,
        quantization=quantization,
        deterministic=deterministic,
        engine=engine,
        matmul_tflops=rate / 1e12,
        sweep=points,
    )
    if json:
        print(format_json(result))
    else:
        print(escape_controls(result.label), f"a large GEMM reaches {rate / 1e12:.3g} TFLOP/s", sep="\n")
        print(f"\n{format_sweep(points)}")
    if to:
        write_json(to, result)


def _parse_batch_sizes(text: str) -> list[int | None]:
    words = [word.strip() for word in text.split(",")]
    if not all(word == "auto" or (word.isdecimal() and int(word)) for word in words):
        raise InputError(f"--batch-sizes takes positive numbers or auto, such as 16,256,auto, not {text!r}")
    return [None if word == "auto" else int(word) for word in words]
