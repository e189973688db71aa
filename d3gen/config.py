"""The settings of a run. The YAML keys, the command-line flags and run.json all come from this one model."""

import difflib
import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast, get_args, overload

import yaml
from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from d3gen.errors import InputError
from d3gen.problems.source import DEFAULT_INSTRUCTION, InputSettings
from d3gen.records import Decoding, VerifierIdentity

if TYPE_CHECKING:
    from d3gen.answers.verifier import Verifier

MAX_CONFIG_BYTES = 1 << 20
MAX_INT32 = 2**31 - 1
MAX_TEMPERATURE = 1e6  # the sampler works in float32

Failure = Literal["wrong", "no_answer", "truncated", "timeout", "too_long", "non_finite", "error"]
Temperature = Annotated[float, Field(ge=0, le=MAX_TEMPERATURE)]
Probability = Annotated[float, Field(ge=0, le=1)]
TokenId = Annotated[int, Field(ge=0, le=MAX_INT32)]
Length = Annotated[int, Field(ge=1, le=MAX_INT32)]


class ResumePolicy(Enum):
    """What a later launch of a run may do with a setting. Shards must agree on all but FREE and CONTENT."""

    FREE = auto()
    PER_LAUNCH = auto()  # may change
    INCREASE = auto()
    APPEND = auto()
    CONTENT = auto()  # may change if the digests of the model, the tokenizer and the problems do not
    FIXED = auto()


FREE, PER_LAUNCH, INCREASE, APPEND, CONTENT, FIXED = ResumePolicy


def create_field(policy: ResumePolicy, default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"resume": policy.name}, **constraints)


class AttemptSettings(BaseModel, title="Attempts"):
    limit: int | None = create_field(INCREASE, None, "Use only the first this many problems.", ge=1, lt=2**63)
    target_kept: int | None = create_field(
        PER_LAUNCH, None, "Stop at this many kept trajectories: the first in input order.", ge=1, lt=2**63
    )
    shard: str | None = create_field(FREE, None, "I/N: process only the rows whose index is I modulo N.")
    samples: int = create_field(INCREASE, 1, "Trajectories requested per problem.", ge=1, le=1024)
    sample_temperature: Temperature = create_field(FIXED, 0.7, "Minimum for samples after the first.", gt=0)
    temperatures: tuple[Temperature, ...] = create_field(
        APPEND, (0.0, 0.1), "One attempt at each, until one is correct.", min_length=1, max_length=64
    )
    retry_on: tuple[Failure, ...] = create_field(PER_LAUNCH, get_args(Failure), "The failures to retry.")
    seed: int = create_field(FIXED, 0, "Seeds sampling above temperature 0.", ge=0, lt=2**63)


class DecodingSettings(BaseModel, title="Decoding"):
    gen_length: Length = create_field(
        INCREASE, 1024, "Maximum output tokens. LLaDA defaults to 256, Dream to 512."
    )
    block_length: Length | None = create_field(FIXED, None, "Tokens per block. Default: the model's.")
    steps: Length | None = create_field(FIXED, None, "Maximum steps per block. Default: the block length.")
    threshold: Probability | Literal["none"] | None = create_field(
        FIXED,
        None,
        "Unmask above this confidence; none: only block_length / steps tokens. Default: the model's.",
    )
    entropy_threshold: FiniteFloat | None = create_field(
        FIXED, None, "Dream: unmask below this entropy, in nats. Default: one token per step.", ge=0
    )
    full_canvas: bool = create_field(FIXED, False, "LLaDA, Dream: decode the blocks after a stop token too.")
    editing_threshold: Probability | None = create_field(
        FIXED, None, "LLaDA2.1: replace tokens above this confidence. Default: no editing."
    )
    max_post_steps: int = create_field(
        FIXED, 16, "Editing: maximum steps after the last mask.", ge=0, le=MAX_INT32
    )
    num_to_transfer: Length = create_field(FIXED, 1, "Editing: minimum tokens unmasked per step.")
    mask_id: TokenId | None = create_field(FIXED, None, "The mask token. Default: from the tokenizer.")
    eos_ids: tuple[TokenId, ...] | None = create_field(
        FIXED, None, "The stop tokens. Default: from the tokenizer.", min_length=1
    )


class MachineSettings(BaseModel, title="Engine and workers"):
    engine: Literal["native", "sglang"] = create_field(FREE, "native", "The inference engine.")
    tensor_parallel: int = create_field(FREE, 1, "GPUs per worker, with --engine sglang.", ge=1)
    workers: int | None = create_field(FREE, None, "Default: enough for every GPU, else 1.", ge=1, le=256)
    batch_size: int | None = create_field(FREE, None, "Per worker. Default: what fits.", ge=1, le=16384)
    device: str | None = create_field(FREE, None, "cpu, cuda or cuda:N. Default: cuda where there is a GPU.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = create_field(
        FIXED, None, "Default: bfloat16 on a GPU, float32 on a CPU."
    )
    quantization: Literal["int8"] | None = create_field(
        FIXED, None, "8-bit weights and activations: faster, but an approximation of the teacher."
    )
    deterministic: bool = create_field(
        FIXED, False, "On a GPU: the same trajectories for any batch size, worker count or resume."
    )
    kernels: Literal["auto", "plain", "triton"] = create_field(FREE, "auto", "The kernel backend.")
    max_restarts: int = create_field(FREE, 3, "Restarts allowed after worker crashes.", ge=0)
    stall_timeout: FiniteFloat = create_field(FREE, 600, "Seconds without a step before a restart.", ge=1)
    log_dir: Path | None = create_field(FREE, None, "For worker logs. Default: logs/ in the run directory.")


class VerifierSettings(BaseModel, title="Verifier"):
    # Excluded from run.json, which records only its identity. bytes is a serialized callable.
    verifier: str | bytes | None = create_field(
        FREE, None, "FILE.py:FUNCTION or package.module:function. Default: math.", exclude=True, repr=False
    )
    verifier_timeout: FiniteFloat = create_field(
        FREE, 10, "Seconds for one call of a custom verifier.", gt=0, le=86400
    )
    verifier_processes: int = create_field(FREE, 8, "Maximum verifier processes per worker.", ge=1, le=256)

    @field_validator("verifier", mode="before")
    @classmethod
    def _check_verifier(cls, value: Any) -> Any:
        if callable(value):
            from d3gen.answers.custom_verifier import serialize_function

            return serialize_function(value)
        if value is None or value == "math":
            return None
        if not isinstance(value, str) or not re.fullmatch(r"(?:.+\.py|[\w.]+):[\w.]+", value):
            raise ValueError("must be FILE.py:FUNCTION, package.module:function or math")
        return value

    def create_verifier(self, identity: VerifierIdentity | None = None) -> "Verifier":
        from d3gen.answers.custom_verifier import CustomVerifier
        from d3gen.answers.verifier import MathVerifier

        if self.verifier is None:
            return MathVerifier()
        return CustomVerifier(self.verifier, self.verifier_timeout, self.verifier_processes, identity)


class Settings(
    MachineSettings,
    VerifierSettings,
    DecodingSettings,
    AttemptSettings,
    InputSettings,
    title="Model and output",
):
    """A None is resolved from the checkpoint or the machine when the run starts."""

    model: str = create_field(CONTENT, ..., "The teacher: a hub id, a directory, or demo.", min_length=1)
    revision: str | None = create_field(
        CONTENT, None, "A hub model's branch, tag or commit. Default: the run's, else main.", min_length=1
    )
    out: Path | None = create_field(FREE, None, "The run directory. The same command again resumes it.")
    instruction: str = create_field(FIXED, DEFAULT_INSTRUCTION, "Appended to each question in the prompt.")

    @field_validator("temperatures", "retry_on", "eos_ids", mode="before")
    @classmethod
    def _split_list(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [item.strip() for item in value.split(",") if item.strip()]
        return [value] if isinstance(value, int | float) else value

    @field_validator("threshold", "entropy_threshold", mode="before")
    @classmethod
    def _parse_none(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str) or value.lower() != "none":
            return value
        return "none" if info.field_name == "threshold" else None

    @field_validator("out", "log_dir", mode="before")
    @classmethod
    def _expand_directory(cls, value: Any) -> Any:
        if value == "":
            raise ValueError("must name a directory")
        return Path(value).expanduser() if isinstance(value, str) else value

    @field_validator("*")
    @classmethod
    def _check_encoding(cls, value: Any) -> Any:
        """Python decodes a command line's invalid bytes as surrogates, which run.json cannot store."""
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, str | Path) and re.search("[\ud800-\udfff]", str(item)):
                raise ValueError("is not valid UTF-8")
        return value

    @field_validator("shard")
    @classmethod
    def _check_shard(cls, shard: str | None) -> str | None:
        if shard is None:
            return None
        match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError("must be I/N with I from 0 to N-1, such as 0/4")
        return f"{int(match[1])}/{int(match[2])}"

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.tensor_parallel > 1 and self.engine != "sglang":
            raise ValueError("tensor_parallel above 1 needs --engine sglang")
        for name in ("quantization", "deterministic"):
            if getattr(self, name) and self.engine != "native":
                raise ValueError(f"{name} needs --engine native")
        if self.verifier and self.verifier_timeout >= self.stall_timeout:
            raise ValueError(f"verifier_timeout must be below stall_timeout ({self.stall_timeout:g})")
        return self

    @property
    def needs_rows(self) -> bool:
        return self.verifier is not None

    def to_decoding(self) -> Decoding:
        """Requires resolved settings. Each request has its own temperature."""
        values = {name: getattr(self, name) for name in ("seed", *DecodingSettings.model_fields)}
        values["threshold"] = None if self.threshold == "none" else self.threshold
        return Decoding(**values)


# The fields of `InputSettings` act only through their problems. All others declare their policy.
RESUME_POLICIES = dict.fromkeys(InputSettings.model_fields, CONTENT) | {
    name: ResumePolicy[cast(dict, field.json_schema_extra)["resume"]]
    for name, field in Settings.model_fields.items()
    if "resume" in cast(dict, field.json_schema_extra or {}) or name not in InputSettings.model_fields
}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@overload
def load_settings(config: Path | None, flags: Mapping[str, Any]) -> Settings: ...
@overload
def load_settings[Model: BaseModel](
    config: Path | None, flags: Mapping[str, Any], model_type: type[Model]
) -> Model: ...
def load_settings(
    config: Path | None, flags: Mapping[str, Any], model_type: type[BaseModel] = Settings
) -> BaseModel:
    """The flags that were given (not None) override the YAML file."""
    values = read_yaml(config) if config else {}
    return _validate_model(
        values | {name: value for name, value in flags.items() if value is not None}, model_type
    )


def validate_settings(values: Mapping[str, Any]) -> Settings:
    return _validate_model(values, Settings)


def _validate_model[Model: BaseModel](values: Mapping[str, Any], model_type: type[Model]) -> Model:
    try:
        return model_type.model_validate(values)
    except ValidationError as exception:
        errors = exception.errors()
        # A misspelt key also explains the missing one, and a bad item the list that is then too short.
        raise InputError(
            _format_error(min(errors, key=lambda f: f["type"] != "extra_forbidden"), model_type)
        ) from None


def _format_error(error: Mapping[str, Any], model_type: type[BaseModel]) -> str:
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"]:
        return str(message)
    name = str(error["loc"][0])
    if error["type"] == "missing":
        return f"{name} is not set: give {format_flag(name)}, or a config file that has it"
    if error["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(name, model_type.model_fields, n=1, cutoff=0)[0]
        return f"unknown setting {name!r}; the nearest known one is {nearest!r}"
    return f"{name} ({format_flag(name)}) cannot be {error['input']!r}: {message[0].lower()}{message[1:]}"


class _Loader(yaml.SafeLoader):
    """Keeps numbers, dates and yes/no as typed, so that each field reads them as its own type."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _check_unique_keys(key for key, _ in node.value)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def _check_unique_keys(keys: Iterable[yaml.Node]) -> None:
    seen = set()
    for key in keys:
        if (name := str(key.value).replace("-", "_")) in seen:
            raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
        seen.add(name)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over 1 MB, too large for a config; problems go after --data")
        with path.open("rb") as file:
            values = yaml.load(file, _Loader)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold settings as 'key: value' lines")
    return {str(key).replace("-", "_"): value for key, value in (values or {}).items()}
