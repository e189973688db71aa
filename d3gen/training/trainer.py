"""transformers' Trainer, fitted to packed batches. The demo teacher and every student train on it."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import TrainerCallback, TrainerState

from d3gen.errors import Stopped
from d3gen.models.weights import save_tensors
from d3gen.training import checkpointing
from d3gen.utils.atomic_io import write_json


class Arguments(transformers.TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """One process uses one GPU: DataParallel would cut a packed batch through its sequences."""
        return min(1, super().n_gpu)


def build_arguments(*, bf16: bool = False, fsdp: bool = False, **options: Any) -> Arguments:
    options.setdefault("report_to", [])
    if fsdp:
        options["fsdp"] = True
        options["fsdp_config"] = {
            "version": 2,
            "transformer_layer_cls_to_wrap": "DecoderLayer",
            "cpu_ram_efficient_loading": True,  # the main rank reads the weights and broadcasts them
            "state_dict_type": "SHARDED_STATE_DICT",
        }
        # Otherwise each rank would hold whole gradients from one micro-batch to the next.
        options["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    arguments = Arguments(
        bf16=bf16 and not fsdp,  # autocast; FSDP instead gathers the weights in bf16
        label_names=["labels"],
        prediction_loss_only=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        train_sampling_strategy="sequential",  # the datasets shuffle themselves, from the seed alone
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        **options,
    )
    if fsdp:
        # Casting a layer's inputs would round the rotation's sines and cosines, which decoding keeps in fp32.
        arguments.fsdp_plugin_args["mixed_precision_policy"] = MixedPrecisionPolicy(
            torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
    return arguments


class Trainer(transformers.Trainer):
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if self.args.fsdp and state.distributed_type == DistributedType.MULTI_CPU:
            # accelerate shards only across GPUs, though torch can across CPU ranks. Switching it on as
            # accelerate does lets a sharded job be tested at small size.
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            self.is_fsdp_enabled = True

    def _get_checkpoint_state(self) -> dict[str, Tensor]:
        """With LoRA, the adapters alone."""
        assert self.model is not None
        state = self.model.state_dict()
        return {name: tensor for name, tensor in state.items() if ".lora_" in name} or state

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """A checkpoint's weights. Trainer's implementation fails on a head that is tied to the embedding."""
        if self.args.should_save:
            assert output_dir
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            state = state_dict or self._get_checkpoint_state()
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
            save_tensors(copies, Path(output_dir, transformers.utils.SAFE_WEIGHTS_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Trainer's implementation skips parameters that the checkpoint names differently."""
        if not self.is_fsdp_enabled:
            stored = load_file(Path(resume_from_checkpoint, transformers.utils.SAFE_WEIGHTS_NAME))
            for name, tensor in self._get_checkpoint_state().items():
                tensor.copy_(stored[name if name in stored else checkpointing.get_0_1_0_name(name)])
        elif not checkpointing.is_sharded_0_1_0(resume_from_checkpoint):  # else it loads with the optimizer
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not checkpointing.is_sharded_0_1_0(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        assert self.model is not None and self.lr_scheduler is not None
        checkpointing.load_sharded_0_1_0(checkpoint, self.model, cast(Any, self.optimizer).optimizer)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt")))


class ProgressCallback(TrainerCallback):
    """Reports the losses, stops a run that has diverged, and marks each checkpoint once it is complete."""

    def __init__(self, student: checkpointing.StudentDirectory, epochs_per_step: float) -> None:
        self.student, self.epochs_per_step = student, epochs_per_step

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        state.epoch = state.global_step * self.epochs_per_step  # to Trainer, a Curriculum is one epoch
        if state.global_step == state.max_steps:
            control.should_log = control.should_evaluate = True
            control.should_save = False

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        for key, name in (("loss", "loss"), ("eval_loss", "held-out loss")):
            if key not in logs:
                continue
            if not math.isfinite(logs[key]):
                raise Stopped(f"the {name} is {logs[key]} at update {state.global_step}; lower learning_rate")
            if state.is_world_process_zero:
                print(
                    f"update {state.global_step:,} of {state.max_steps:,}: {name} {logs[key]:.4f}", flush=True
                )

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        args.distributed_state.wait_for_everyone()
        if state.is_world_process_zero:
            self.student.keep_newest_checkpoint()
            write_json(self.student.path / checkpointing.TRAINER_STATE, asdict(state))
