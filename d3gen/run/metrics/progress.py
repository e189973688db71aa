"""The counts of a run, which add up over workers, and the ETA that follows from them."""

from typing import Any, Self

import msgspec
import numpy as np

from d3gen.records import Attempt
from d3gen.run.metrics.throughput import Rates
from d3gen.run.reading import Run
from d3gen.run.storage.outcomes import DONE, REASON_CODES


class PassCounts(msgspec.Struct, array_like=True):
    pending: int = 0
    attempts: int = 0
    graded: int = 0  # attempts at problems that have a ground truth
    correct: int = 0
    tokens: int = 0
    steps: int = 0
    retried: int = 0  # attempts whose reason is in `retry_on`
    retried_steps: int = 0


class Progress(msgspec.Struct):
    """The state of a run when it was read, or one worker's changes since. Their sum is the current state."""

    passes: list[PassCounts]
    done: int = 0  # this and the next three count (problem, sample) pairs
    tried: int = 0
    graded: int = 0  # tried, with a ground truth
    correct: int = 0
    target: int = 0  # `target_kept`, or 0
    kept: int = 0  # toward the target
    steps_in_flight: int = 0
    rates: Rates = Rates()

    @classmethod
    def create_empty(cls, num_passes: int, **fields: Any) -> Self:
        return cls([PassCounts() for _ in range(num_passes)], **fields)

    @classmethod
    def from_run(cls, run: Run, shard: str | None = None) -> Self:
        is_selected = run.outcomes.select_rows(shard)
        next_attempts = run.outcomes.get_next_attempt(run.outcomes.codes).ravel()[: run.num_pairs]
        next_attempts = next_attempts[is_selected.repeat(run.config.samples)[: run.num_pairs]]
        entries = run.entries.compress(is_selected[run.entries["idx"]]) if shard else run.entries
        is_retried = run.outcomes.is_retried[entries["reason"]]
        columns = [  # in the order of PassCounts
            *(None, entries["graded"], entries["reason"] == REASON_CODES["correct"]),
            *(entries["tokens"], entries["steps"], is_retried, is_retried * entries["steps"]),
        ]
        num_passes = len(run.config.temperatures)
        sums: list[Any] = [np.bincount(next_attempts[next_attempts != DONE], minlength=num_passes)]
        sums += [np.bincount(entries["attempt"], column, num_passes) for column in columns]
        passes = [PassCounts(*counts) for counts in np.array(sums, np.int64).T.tolist()]
        done, correct = int((next_attempts == DONE).sum()), sum(counts.correct for counts in passes)
        is_first = np.diff(run.config.get_pair_indices(entries), prepend=-1) != 0
        tried, graded = int(is_first.sum()), int((is_first & entries["graded"]).sum())
        target = run.config.target_kept or 0
        return cls(passes, done, tried, graded, correct, target, target and int(run.is_kept.sum()))

    def count_attempt(self, record: Attempt, is_retried: bool, next_attempt: int) -> None:
        counts = self.passes[record.attempt]
        counts.pending -= 1
        counts.attempts += 1
        counts.graded += record.is_graded
        counts.correct += record.is_correct
        counts.tokens += len(record.output_ids)
        counts.steps += record.steps
        counts.retried += is_retried
        counts.retried_steps += is_retried * record.steps
        if next_attempt == DONE:
            self.done += 1
        else:
            self.passes[next_attempt].pending += 1

    def __add__(self, other: Self) -> Self:
        return _add_fields(self, other)

    @property
    def pending(self) -> int:
        return sum(counts.pending for counts in self.passes)

    def estimate_remaining_seconds(self) -> float | None:
        """The steps of the pending attempts and of their expected retries, at the current rate."""
        if not self.rates.steps_per_s or not self.passes[0].attempts:
            return None
        # A pass with no attempts yet is assumed to cost what the preceding failures did, and to always fail.
        # That remains a lower bound while most of it is pending, since its short attempts finish first.
        estimates, cost = [], 0.0
        for counts in self.passes:
            if counts.attempts:
                mean = max(counts.steps / counts.attempts, cost if counts.pending > counts.attempts else 0)
                estimates.append((mean, counts.retried / counts.attempts))
                cost = counts.retried_steps / counts.retried if counts.retried else mean
            else:
                estimates.append((cost, 1.0))
        steps = cost_with_retries = 0.0
        for counts, (cost, retry_rate) in zip(self.passes[::-1], estimates[::-1], strict=True):
            cost_with_retries = cost + retry_rate * cost_with_retries
            steps += counts.pending * cost_with_retries
        if self.kept and self.pending:  # only the tasks that the target still needs, at the yield so far
            steps *= min(1, max(0, self.target - self.kept) * self.tried / self.kept / self.pending)
        # Sequences in flight have run some of their steps, but the long ones exceed the mean.
        return max(steps - self.steps_in_flight, steps / 2) / self.rates.steps_per_s


def _add_fields(first: Any, second: Any) -> Any:
    if isinstance(first, msgspec.Struct):
        return type(first)(*map(_add_fields, *map(msgspec.structs.astuple, (first, second))))
    return list(map(_add_fields, first, second)) if isinstance(first, list) else first + second
