"""The settings of a distillation: its YAML keys and its flags. The defaults suit the demo teacher."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from d3gen.run.selection import SelectionSettings


class Recipe(BaseModel, title="Masks"):
    """How trajectories are masked."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    masks: Literal["trajectory", "random"] = Field(
        "trajectory", description="trajectory: in the teacher's order. random: the control."
    )
    min_mask_ratio: float = Field(0.0, ge=0, le=1, description="Where the floor of the mask ratio starts.")
    max_mask_ratio: float = Field(0.8, gt=0, le=1, description="The highest ratio; the floor rises to it.")
    first_window: float = Field(
        0.5,
        gt=0,
        le=1,
        description="The window's first width, as a fraction of a block; it grows to a block.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the held-out set, the order and the masks.")

    @model_validator(mode="after")
    def _check_ratios(self) -> Self:
        if self.min_mask_ratio > self.max_mask_ratio:
            raise ValueError("min_mask_ratio is above max_mask_ratio")
        return self


class DataSettings(SelectionSettings, title="Data"):
    """A run or an export records the first three. A file of records alone does not."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = Field(None, min_length=1, description="The teacher. Default: the input's.")
    block_length: int | None = Field(None, ge=1, description="Default: the input's, else the model's.")
    mask_id: int | None = Field(None, ge=0, description="Default: the input's, else the tokenizer's.")
    init: str | None = Field(None, min_length=1, description="Start from this checkpoint, not the teacher.")


class DistillSettings(DataSettings, Recipe, title="Training"):
    epochs: float = Field(4, gt=0, le=10_000, description="Passes over the trajectories.")
    max_steps: int | None = Field(
        None, ge=1, le=10**8, description="The number of updates; overrides epochs."
    )
    batch_size: int = Field(8, ge=1, le=65536, description="Sequences in an update, over all ranks.")
    learning_rate: float = Field(3e-4, gt=0, description="AdamW's peak rate; 0.002 with LoRA.")
    schedule: Literal["linear", "cosine", "constant_with_warmup"] = Field(
        "linear", description="After the warm-up: linear, cosine or constant_with_warmup."
    )
    warmup_share: float = Field(0.03, ge=0, lt=1, description="The fraction of the updates that warm up.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay; norms are exempt.")
    entropy_weight: float = Field(1.0, ge=0, description="The weight of the entropy of correct predictions.")
    entropy_temperature: float = Field(0.5, gt=0, description="The temperature of the entropy term.")
    held_out: int = Field(128, ge=1, description="Problems set aside for evaluation; a tenth at most.")

    lora_rank: int | None = Field(None, ge=1, le=4096, description="Train LoRA adapters, not every weight.")
    lora_alpha: int | None = Field(None, gt=0, description="Scale is alpha / rank. Default: the rank.")
    lora_experts: bool = Field(True, description="Give each routed expert an adapter too.")

    device: Literal["cpu", "cuda"] | None = Field(None, description="Default: cuda where there is a GPU.")
    kernels: Literal["auto", "plain"] = Field("auto", description="plain: the slow reference kernels.")
    micro_batch_size: int = Field(8, ge=1, description="Maximum sequences per forward and rank.")
    bf16: bool = Field(
        False, description="Compute in bf16, as LoRA on a GPU always does. Trained weights stay fp32."
    )
    gradient_checkpointing: bool = Field(False, description="Recompute each layer in the backward pass.")
    recompute_above: int = Field(0, ge=0, description="Checkpoint only micro-batches of more packed tokens.")
    fsdp: bool = Field(False, description="Shard weights, gradients and optimizer over the ranks.")
    log_steps: int = Field(20, ge=1, description="Updates between logs of the training loss.")
    save_steps: int = Field(200, ge=1, description="Updates between evaluations, and between checkpoints.")
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = Field((), description="Also log to these.")

    @field_validator("report_to", mode="before")
    @classmethod
    def _split_list(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    def resolve_learning_rate(self) -> Self:
        """Adapters start at zero and have few parameters, so their default is higher."""
        is_default = self.lora_rank and "learning_rate" not in self.model_fields_set
        return self.model_copy(update={"learning_rate": 2e-3}) if is_default else self

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        if self.lora_rank and self.fsdp:
            raise ValueError("fsdp shards full training; with lora_rank every rank holds the frozen base")
        if self.lora_alpha and not self.lora_rank:
            raise ValueError("lora_alpha needs lora_rank")
        return self


# These leave the result as it is, up to rounding and the grouping of means, and so may change on a resume.
MUTABLE_ON_RESUME = {
    "model", "init", "report_to", "device", "kernels", "micro_batch_size", "gradient_checkpointing",
    "recompute_above",
}  # fmt: skip
