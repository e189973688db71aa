"""Which of a run's trajectories go into a training set. `export`, `distill` and `Run.to_dataset` share it."""

from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from d3gen.run.reading import Run
from d3gen.run.storage.index import Entries, concatenate_entries
from d3gen.run.storage.outcomes import ACCEPTED_CODES, REASON_CODES


class SelectionSettings(BaseModel, title="Selection"):
    model_config = ConfigDict(extra="forbid", frozen=True)

    select: Literal["all", "shortest", "fewest-steps"] = Field(
        default="all",
        description="Of each problem's trajectories: all, or the one with the fewest tokens or steps.",
    )
    max_per_problem: int | None = Field(
        default=None,
        ge=1,
        lt=2**31,
        description="Take up to this many per problem, in the order of --select.",
    )
    min_pass_rate: float | None = Field(
        default=None, ge=0, le=1, description="Drop problems with a lower fraction of correct attempts."
    )
    max_pass_rate: float | None = Field(
        default=None, ge=0, le=1, description="Drop problems with a higher fraction of correct attempts."
    )

    @model_validator(mode="after")
    def _check_pass_rates(self) -> Self:
        if self.max_pass_rate is not None and (self.min_pass_rate or 0) > self.max_pass_rate:
            raise ValueError(
                f"min_pass_rate={self.min_pass_rate} is above max_pass_rate={self.max_pass_rate}"
            )
        return self


class Selection(NamedTuple):
    entries: Entries  # in input order
    dropped: dict[str, int]  # trajectories, by cause


def count_by_problem(run: Run, entries: Entries, mask: NDArray[np.bool_] | None = None) -> NDArray[np.intp]:
    """[idx]: the number of `entries`, or of those in `mask`."""
    idx = entries["idx"] if mask is None else entries["idx"][mask]
    return np.bincount(idx, minlength=len(run.outcomes.codes))


def count_attempts(run: Run) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """[idx] twice: correct attempts, and attempts with a verdict. Retries and duplicates count in both."""
    entries = run.entries
    correct = count_by_problem(run, entries, entries["reason"] == REASON_CODES["correct"])
    return correct, count_by_problem(run, entries, entries["graded"])


def compute_pass_rates(run: Run) -> NDArray[np.float64]:
    """[idx]: NaN for a problem that has no attempt with a verdict."""
    correct, graded = count_attempts(run)
    return correct / np.where(graded, graded, np.nan)


def select_entries(
    run: Run, settings: SelectionSettings, *, include_failed: bool = False, include_unverified: bool = False
) -> Selection:
    entries = run.entries if include_failed else run.kept_entries
    if include_unverified and not include_failed:
        entries = concatenate_entries([entries, run.unverified_entries])
        entries = entries.take(np.lexsort((entries["sample"], entries["idx"])))
    indices, dropped = select_indices(
        settings,
        entries["idx"],
        entries["tokens"],
        entries["steps"],
        compute_pass_rates(run)[entries["idx"]],
        is_failed=~np.isin(entries["reason"], ACCEPTED_CODES),
    )
    return Selection(entries.take(indices), dropped)


def select_indices(
    settings: SelectionSettings,
    idx: NDArray,
    tokens: NDArray,
    steps: NDArray,
    pass_rates: NDArray,
    is_failed: NDArray[np.bool_] | None = None,
) -> tuple[NDArray[np.intp], dict[str, int]]:
    """Of trajectories given as parallel arrays: the selected indices, ascending, and the drops by cause."""
    is_selected, dropped = np.ones(len(idx), bool), {}

    def drop(mask: NDArray[np.bool_], cause: str) -> None:
        if count := int(np.count_nonzero(mask & is_selected)):
            dropped[cause] = count
            is_selected[mask] = False

    if (minimum := settings.min_pass_rate) is not None:
        drop(pass_rates < minimum, f"the problem's pass rate is below {minimum:g}")
    if (maximum := settings.max_pass_rate) is not None:
        drop(pass_rates > maximum, f"the problem's pass rate is above {maximum:g}")
    if (minimum, maximum) != (None, None):
        drop(np.isnan(pass_rates), "the problem has no pass rate, since it has no verdict")

    if limit := settings.max_per_problem or (None if settings.select == "all" else 1):
        # The last key is primary. The sort is stable, so ties go to the earlier sample.
        keys = {"all": [], "shortest": [steps, tokens], "fewest-steps": [tokens, steps]}[settings.select]
        order = np.lexsort([*keys, *([] if is_failed is None else [is_failed]), idx])
        sorted_idx, ranks = idx[order], np.empty_like(order)
        ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_idx, sorted_idx)
        name = {"all": "first", "shortest": "shortest", "fewest-steps": "fewest-step"}[settings.select]
        drop(ranks >= limit, f"beyond the {limit:,} {name} of the problem")
    return np.flatnonzero(is_selected), dropped
