"""Training a student, which starts as a copy of the teacher or of `init`, on the teacher's trajectories."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from transformers import PrinterCallback

from d3gen.errors import InputError
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.locate import locate_model
from d3gen.models.provenance import TRAINING_PROBLEMS_FILE, read_training_problems
from d3gen.models.transformer import Transformer
from d3gen.models.weights import create_empty_network, load_network, save_weights
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.run.storage.revisions import get_teacher_reference
from d3gen.training.checkpointing import TRAINER_STATE, DistillRecord, StudentDirectory
from d3gen.training.data import Curriculum, TrajectoryDataset, build_eval_sequences
from d3gen.training.lora import add_adapters, merge_adapters, save_adapter
from d3gen.training.objective import Objective
from d3gen.training.settings import DistillSettings
from d3gen.training.trainer import Arguments, ProgressCallback, Trainer, build_arguments
from d3gen.training.validation import validate_training_kernels
from d3gen.utils.atomic_io import write_json
from d3gen.utils.devices import choose_device, get_free_bytes

MAX_PARAMETERS_WITHOUT_CONFIG = 50_000_000
ADAPTER_DIRECTORY = "adapter"
BYTES_PER_PARAMETER = 16  # the weight, its gradient and Adam's two moments, all in fp32


def distill(paths: Sequence[Path], out: Path, settings: DistillSettings) -> None:
    """Train or resume the student in `out` on the trajectories in `paths`. Every rank calls this."""
    for name in settings.report_to:
        if not find_spec(name):
            raise InputError(f"--report-to {name} needs its package: pip install {name}")
    dataset = TrajectoryDataset(*paths, settings=settings)
    training, held_out = dataset.split(settings.held_out, settings.seed)
    base_model, base, teacher_digest = _open_base(dataset, settings)
    settings = settings.resolve_learning_rate()
    record = DistillRecord(
        teacher=teacher_digest,
        trajectories=dataset.compute_digest(base.model_config.vocab_size),
        settings=settings.model_dump(mode="json"),
        init=base.compute_digest() if settings.init else None,
    )
    problems = read_training_problems(base.directory) | {dataset.question_hashes[index] for index in training}
    student = StudentDirectory(out, record)
    steps = settings.max_steps or math.ceil(settings.epochs * len(training) / settings.batch_size)
    arguments = _build_arguments(settings, out, steps)
    distributed = arguments.distributed_state

    with ExitStack() as stack:
        if student.is_finished:
            distributed.print(f"{out} is already trained")
            return
        _check_free_memory(base, settings, arguments)
        distributed.wait_for_everyone()  # each has checked the directory before it changes
        if distributed.is_main_process:
            stack.enter_context(student.lock())
        distributed.wait_for_everyone()
        latest = next(map(str, reversed(student.list_checkpoints())), None)
        arguments.eval_on_start = latest is None
        distributed.print(
            f"{len(training):,} trajectories with {settings.masks} masks and {len(held_out):,} held out; "
            f"{steps:,} updates of {settings.batch_size} on {arguments.world_size} x {arguments.device.type}"
            + (", sharded" if arguments.fsdp else "")
            + (f"; resuming from {latest}" if latest else ""),
            flush=True,
        )
        for cause, count in dataset.excluded.items():
            distributed.print(f"excluded {count:,} records: {cause}")

        eval_sequences, collator = build_eval_sequences(dataset, held_out), dataset.create_collator()
        if settings.kernels == "auto" and arguments.device.type == "cuda":
            dtype = torch.bfloat16 if arguments.bf16 or settings.bf16 else torch.float32
            validate_training_kernels(
                base.model_config, collator(eval_sequences[:3]), arguments.device, dtype
            )
        objective = _build_objective(base, settings, arguments)
        trainer = Trainer(
            objective,
            arguments,
            data_collator=collator,
            train_dataset=Curriculum(dataset, training, steps * settings.batch_size, settings),
            eval_dataset=eval_sequences,
            callbacks=[ProgressCallback(student, epochs_per_step=settings.batch_size / len(training))],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume_from_checkpoint=latest)

        state = trainer.accelerator.get_state_dict(trainer.model)  # under FSDP, gathered to the main rank
        if distributed.is_main_process:
            write_json(out / TRAINER_STATE, asdict(trainer.state))
            write_json(out / TRAINING_PROBLEMS_FILE, sorted(problems))
            student.copy_teacher_files(base.directory)
            state = {name.removeprefix("network."): tensor for name, tensor in state.items()}
            if rank := settings.lora_rank:
                alpha = settings.lora_alpha or rank
                save_adapter(objective.network, base, out / ADAPTER_DIRECTORY, base_model, rank, alpha)
                state = merge_adapters(objective.network, alpha / rank)
            save_weights(state, base, out)
            student.remove_checkpoints()
            print(f"The student is in {out}")
        distributed.wait_for_everyone()
    distributed.destroy_process_group()


def _open_base(dataset: TrajectoryDataset, settings: DistillSettings) -> tuple[str, Checkpoint, str]:
    """The name and the checkpoint that the student starts from, and the digest of its teacher."""
    manifests = dataset.manifests
    teachers = list(dict.fromkeys(manifest.identity.model for manifest in manifests))
    if len(teachers) > 1 and not settings.init:
        raise InputError("the inputs come from different teachers; choose the model to train with --init")
    model = settings.init or (
        get_teacher_reference(manifests[0], settings.model) if manifests else settings.model
    )
    assert model
    try:
        metadata = Checkpoint.open(locate_model(model, weights=False, code=True), weights=False)
    except InputError as error:
        advice = "" if settings.init else ". If the run's teacher has moved, give its path with --model"
        raise InputError(f"{error}{advice}") from None
    network = create_empty_network(metadata.model_config, "meta", torch.float32)
    num_parameters = sum(parameter.numel() for parameter in network.parameters())
    if num_parameters > MAX_PARAMETERS_WITHOUT_CONFIG and "learning_rate" not in settings.model_fields_set:
        raise InputError(
            f"{model} has {num_parameters:,} parameters, and the defaults suit only the demo: their learning "
            "rate would ruin it. Give a preset that sets learning_rate: --config with "
            "configs/distill-llada2-mini-lora.yaml, distill-sdar-8b.yaml or distill-llada-8b.yaml"
        )
    if metadata.family is not dataset.family:
        raise InputError(
            f"{model} is {metadata.family.name}, and the trajectories are {dataset.family.name}'s"
        )
    base = Checkpoint.open(model)
    digest = base.compute_digest()
    if not settings.init and teachers not in ([], [digest]):
        raise InputError(
            f"{model} is not the model that made this run; give that with --model, or this with --init"
        )
    for tokenizer in {
        manifest.identity.tokenizer for manifest in manifests if manifest.identity.model != digest
    }:
        if PromptTokenizer(base.directory).compute_digest() != tokenizer:
            raise InputError(f"--init {model} has another tokenizer or chat template than the trajectories")
    return model, base, teachers[0] if teachers else digest


def _build_arguments(settings: DistillSettings, out: Path, steps: int) -> Arguments:
    device = choose_device(settings.device)
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    per_rank, remainder = divmod(settings.batch_size, world_size)
    if remainder:
        raise InputError(f"batch_size {settings.batch_size} is not divisible by {world_size} ranks")
    micro = max(n for n in range(1, min(per_rank, settings.micro_batch_size) + 1) if per_rank % n == 0)
    bf16 = settings.bf16 or (device.type == "cuda" and settings.lora_rank is not None)
    if bf16 and device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = True  # for the fp32 router; exact for bf16 inputs
    return build_arguments(
        output_dir=str(out),
        use_cpu=device.type == "cpu",
        bf16=bf16,
        fsdp=settings.fsdp and world_size > 1,
        seed=settings.seed,
        max_steps=steps,
        per_device_train_batch_size=micro,
        per_device_eval_batch_size=micro,
        gradient_accumulation_steps=per_rank // micro,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        lr_scheduler_type=settings.schedule,
        warmup_steps=int(settings.warmup_share * steps),
        logging_steps=min(settings.log_steps, steps),
        eval_strategy="steps",
        eval_steps=settings.save_steps,
        save_steps=settings.save_steps,
        report_to=list(settings.report_to),
        run_name=out.name,
    )


def _get_base_dtype(settings: DistillSettings, arguments: Arguments) -> torch.dtype:
    return torch.bfloat16 if settings.lora_rank and arguments.bf16 else torch.float32


def _add_adapters(network: Transformer, settings: DistillSettings) -> None:
    if rank := settings.lora_rank:
        torch.manual_seed(settings.seed)
        add_adapters(network, rank, settings.lora_alpha or rank, settings.lora_experts)


def _check_free_memory(base: Checkpoint, settings: DistillSettings, arguments: Arguments) -> None:
    network = create_empty_network(base.model_config, "meta", _get_base_dtype(settings, arguments))
    _add_adapters(network, settings)
    needed = sum(
        p.numel() * BYTES_PER_PARAMETER if p.requires_grad else p.nbytes for p in network.parameters()
    )
    needed //= arguments.world_size if arguments.fsdp else 1
    if needed > (free := get_free_bytes(arguments.device, 1.0)):
        advice = "set lora_rank, or set fsdp and start more ranks with torchrun"
        raise InputError(
            f"weights, gradients and optimizer need {needed / 2**30:.0f} GiB on each rank, and "
            f"{arguments.device} has {free / 2**30:.0f} GiB free; "
            + ("lower lora_rank or pass --no-lora-experts" if settings.lora_rank else advice)
        )


def _build_objective(base: Checkpoint, settings: DistillSettings, arguments: Arguments) -> Objective:
    dtype = _get_base_dtype(settings, arguments)
    if arguments.fsdp and arguments.process_index > 0:
        network = create_empty_network(base.model_config, "cpu", dtype)  # rank 0 broadcasts it
    else:
        network = load_network(base, "cpu" if arguments.fsdp else arguments.device, dtype)
    _add_adapters(network, settings)

    def run_layer(layer: Any, x: Any, *args: Any) -> Any:
        if len(x) <= settings.recompute_above:
            return layer(x, *args)
        return checkpoint(layer, x, *args, use_reentrant=False, preserve_rng_state=False)

    if settings.gradient_checkpointing:
        for index, layer in enumerate(network.layers):
            network.layers[index] = checkpoint_wrapper(layer, checkpoint_fn=run_layer)
    return Objective(
        network, settings.entropy_weight, settings.entropy_temperature, settings.kernels == "plain"
    )
