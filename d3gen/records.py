"""The types that packages share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from d3gen.errors import InputError

Finish = Literal["eos", "length", "too_long", "non_finite"]
Reason = Literal[
    "correct", "wrong", "no_answer", "truncated", "timeout", "too_long", "non_finite", "unverified", "error"
]
Index = Annotated[int, msgspec.Meta(ge=0)]


class Message(msgspec.Struct, frozen=True, gc=False):
    """One turn of a chat prompt."""

    role: str  # system, user or assistant
    content: str


class Problem(msgspec.Struct, frozen=True, gc=False):
    idx: int  # position in the run's order: with one unshuffled source, its row index
    id: str
    question: str
    ground_truth: str | None  # None only where the user allowed problems without one
    extra: dict[str, Any] = {}  # input columns that the user requested with keep_columns
    history: tuple[Message, ...] = ()  # the system and few-shot turns before the question
    omit_instruction: bool = False  # the prompt requests an answer format of its own
    source: str | None = None  # its name; None in a run that 0.1.0 started
    row: bytes | None = None  # the whole input row as JSON, where the verifier needs it


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How blocks are unmasked. docs/settings.md explains each field."""

    mask_id: int
    eos_ids: Sequence[int]
    block_length: int = 32
    gen_length: int = 1024
    steps: int | None = None  # None: the block length
    threshold: float | None = 0.95  # None: a step unmasks only its quota
    entropy_threshold: float | None = None  # takes the place of `threshold` for Dream
    temperature: float = 0.0
    seed: int = 0
    editing_threshold: float | None = None  # None: no editing
    max_post_steps: int | None = 16
    num_to_transfer: int | None = 1
    full_canvas: bool = False  # with full attention, also decode the blocks after a stop token

    def __post_init__(self) -> None:
        counts = {"mask_id": 0, "block_length": 1, "gen_length": 1}
        if self.steps is not None:
            counts["steps"] = 1
        if self.editing:
            counts |= {"max_post_steps": 0, "num_to_transfer": 1}
        for name, minimum in counts.items():
            value = getattr(self, name)
            if not hasattr(value, "__index__") or value < minimum:
                raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        for name in ("threshold", "editing_threshold"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise InputError(f"{name} must lie between 0 and 1, not {value!r}")
        for name in ("temperature", "entropy_threshold"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value!r}")
        if self.mask_id in self.eos_ids:
            raise InputError(f"token {self.mask_id} cannot be both the mask and a stop token")

    @property
    def editing(self) -> bool:
        return self.editing_threshold is not None


class Trajectory(msgspec.Struct, kw_only=True, gc=False):
    """What a decode produced. Positions count from the first token after the prompt."""

    output_ids: list[int]
    step_map: list[int]  # the step that unmasked each token; steps run on across blocks
    confidence: list[float]  # the token's probability at temperature 1, at that step
    edits: list[list[int]]  # [step, position, new token, old token], inside output_ids
    steps: int
    finish: Finish
    # The last block's positions beyond the output. They were decoded too, and influenced the others.
    tail_ids: list[int]
    tail_step_map: list[int]
    tail_confidence: list[float]
    tail_edits: list[list[int]] = []


class SharedPrefix(NamedTuple):
    """A decode's first `num_steps` steps are those of `trajectory`, an earlier attempt on the same prompt."""

    trajectory: Trajectory
    num_steps: int


@dataclass(frozen=True, slots=True)
class Request:
    """One decode. Its random numbers depend on the seed and `key`, and on nothing else in the batch."""

    prompt_ids: Sequence[int]
    temperature: float
    key: tuple[int, int, int]  # (row, sample, attempt)
    gen_length: int | None = None  # overrides the Decoding's
    prefix: SharedPrefix | None = None  # steps that need no forward
    retry_temperatures: tuple[float, ...] = ()  # of the later attempts
    retry_prefixes: tuple[
        SharedPrefix, ...
    ] = ()  # of the same; the engine sets them when it returns the request

    @property
    def num_shared_steps(self) -> int:
        return self.prefix.num_steps if self.prefix else 0

    def create_retry(self) -> "Request":
        row, sample, attempt = self.key
        return replace(
            self,
            temperature=self.retry_temperatures[0],
            key=(row, sample, attempt + 1),
            prefix=next(iter(self.retry_prefixes), None),
            retry_temperatures=self.retry_temperatures[1:],
            retry_prefixes=self.retry_prefixes[1:],
        )


@dataclass(frozen=True, slots=True)
class Verdict:
    reason: Reason
    answer: str | None  # the extracted final answer
    error: str | None = None  # why a custom verifier gave no verdict

    @property
    def correct(self) -> bool:
        return self.reason == "correct"


class VerifierIdentity(msgspec.Struct, frozen=True):
    """What a run records of a custom verifier. It is compared, and never used to load code."""

    name: str
    digest: str

    def __str__(self) -> str:
        return f"{self.name} (content {self.digest[:12]})"


class Attempt(Trajectory, kw_only=True, gc=True, dict=True):
    """One record of a part: a trajectory, its problem and its verdict."""

    id: str
    idx: Index
    sample: Index
    attempt: Index
    temperature: float
    question: str
    gt_answer: str | None
    prompt_ids: list[int]
    gen_length: int
    generated_text: str
    llm_answer: str | None
    is_correct: bool
    reason: Reason
    source: str | msgspec.UnsetType = msgspec.UNSET
    extra: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    history: list[Message] | msgspec.UnsetType = msgspec.UNSET
    omit_instruction: bool | msgspec.UnsetType = msgspec.UNSET
    verifier_digest: str | msgspec.UnsetType = msgspec.UNSET  # of a custom verifier and the row it was given
    error: str | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_graded(self) -> bool:
        return self.gt_answer is not None or bool(self.verifier_digest)

    def __post_init__(self) -> None:
        if not len(self.output_ids) == len(self.step_map) == len(self.confidence):
            raise ValueError("output_ids, step_map and confidence differ in length")

    def _repr_html_(self) -> str | None:
        """For notebooks. `Run` attaches the renderer, which needs the run's tokenizer."""
        render_html = vars(self).get("render_html")
        return render_html and render_html(self)


def compute_unmasking_ranks(step_map: ArrayLike, confidence: ArrayLike) -> NDArray[np.intp]:
    """For each position, the number of tokens that were unmasked before it.

    One step unmasks several tokens at once; the more confident goes first, then the lower position.
    """
    order = np.lexsort((-np.asarray(confidence), np.asarray(step_map)))  # stable, and the last key leads
    return np.argsort(order)
