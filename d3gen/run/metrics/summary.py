"""summary.json: the yield and cost of a run, in total, per pass and per reason."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.power.energy import Energy, read_energy
from d3gen.records import Reason
from d3gen.run.metrics.progress import Progress
from d3gen.run.metrics.throughput import WorkerThroughput, get_busy_intervals, read_throughput
from d3gen.run.reading import Run
from d3gen.run.storage.index import Entries
from d3gen.run.storage.layout import POWER_DIRECTORY
from d3gen.run.storage.outcomes import REASON_CODES, REASONS


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """Passes overlap in time, so the run's seconds and energy are apportioned by computed steps."""

    attempts: int
    tokens: int
    steps: int
    steps_saved: int  # of `steps`: shared with an earlier attempt, and so not computed again
    tokens_per_forward: float | None  # output tokens over denoising steps
    share: float  # of all the run's computed steps
    seconds: float
    energy_j: float | None


class Pass(Cost, frozen=True, kw_only=True):
    attempt: int
    temperature: float
    graded: int  # attempts at problems that have a ground truth
    correct: int
    yield_: float | None = msgspec.field(name="yield")  # correct / graded
    pending: int
    reasons: dict[Reason, int]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    problems: int
    samples: int
    shard: str | None  # if set, every count and `complete` cover this shard only
    target_kept: int | None
    kept: int  # rows of trajectories.jsonl
    duplicates: int  # accepted trajectories that repeat a lower sample's, and are not written again
    complete: bool
    solved: int  # problems with a kept trajectory
    tried: int  # (problem, sample) pairs with an attempt
    graded: int  # tried pairs that have a ground truth
    correct: int  # pairs with a correct attempt, duplicates included
    done: int  # pairs with no attempt left
    pending: int
    unverified: int
    skipped_rows: int
    corrupt_records: int = msgspec.field(name="damaged_lines")
    attempts: int
    tokens: int
    steps: int
    steps_saved: int
    tokens_per_forward: float | None
    seconds: float  # in which any worker was decoding
    tokens_per_s: float | None
    energy_j: float | None
    kwh: float | None
    joules_per_token: float | None
    joules_per_kept: float | None
    energy: Energy  # how it was measured
    passes: list[Pass]
    reasons: dict[Reason, Cost]
    superseded: Cost  # not in `attempts`: beyond the target, or replaced after a new gen_length or verdict


def summarize_run(
    run: Run, workers: list[WorkerThroughput] | None = None, progress: Progress | None = None
) -> Summary:
    entries, kept_rows, progress = (
        run.entries,
        run.entries["idx"][run.is_kept],
        progress or Progress.from_run(run),
    )
    energy = read_energy(run.directory / POWER_DIRECTORY)
    workers = read_throughput(run.directory) if workers is None else workers
    intervals = get_busy_intervals(workers)
    seconds = round(sum(end - start for start, end in intervals), 3)
    # [attempts, tokens, steps, steps saved] x [attempt, reason], of the run and of the superseded attempts
    table, superseded = _tabulate(entries, run), _tabulate(run.superseded, run)
    saved = np.zeros(table.shape[1:])
    for attempt, reason, steps in (item for worker in workers for item in worker.samples[-1].saved_steps):
        if 0 <= attempt < len(saved) and reason in REASON_CODES:
            saved[attempt, REASON_CODES[reason]] += steps
    # Workers do not know which attempts will be superseded, so a cell's saving is split by steps.
    saved_fraction = np.minimum(1, saved / np.maximum(1, table[2] + superseded[2]))
    table[3], superseded[3] = np.rint(saved_fraction * table[2]), np.rint(saved_fraction * superseded[2])
    _, total_tokens, total_steps, total_saved = (table + superseded).sum((1, 2)).tolist()

    def compute_cost(cells: NDArray[np.int64]) -> dict[str, Any]:
        attempts, tokens, steps, steps_saved = cells.reshape(4, -1).sum(1).tolist()
        fraction = safe_divide(steps - steps_saved, total_steps - total_saved) or 0.0
        return {
            "attempts": attempts,
            "tokens": tokens,
            "steps": steps,
            "steps_saved": steps_saved,
            "tokens_per_forward": safe_divide(tokens, steps),
            "share": fraction,
            "seconds": fraction * seconds,
            "energy_j": None if energy.energy_j is None else fraction * energy.energy_j,
        }

    def summarize_pass(attempt: int, temperature: float) -> Pass:
        counts, reason_counts = progress.passes[attempt], table[0, attempt].tolist()
        return Pass(
            attempt=attempt,
            temperature=temperature,
            graded=counts.graded,
            correct=counts.correct,
            yield_=safe_divide(counts.correct, counts.graded),
            pending=counts.pending,
            reasons={REASONS[code]: count for code, count in enumerate(reason_counts) if count},
            **compute_cost(table[:, attempt]),
        )

    costs = {name: compute_cost(table[:, :, code]) for name, code in REASON_CODES.items()}
    total = compute_cost(table)
    return Summary(
        problems=int(run.outcomes.is_selected.sum()),
        samples=run.config.samples,
        shard=run.config.shard,
        target_kept=run.config.target_kept,
        kept=len(kept_rows),
        duplicates=int(run.is_duplicate.sum()),
        complete=not progress.pending,
        solved=int(np.count_nonzero(np.diff(kept_rows, prepend=-1))),
        **{name: getattr(progress, name) for name in ("tried", "graded", "correct", "done", "pending")},
        unverified=len(run.unverified_entries),
        skipped_rows=len(run.manifest.input.skipped),
        corrupt_records=len(run.corrupt_records),
        **{
            name: total[name] for name in ("attempts", "tokens", "steps", "steps_saved", "tokens_per_forward")
        },
        seconds=seconds,
        tokens_per_s=safe_divide(total_tokens, seconds),
        energy_j=energy.energy_j,
        kwh=energy.kwh,
        joules_per_token=energy.divide_by(total_tokens),
        joules_per_kept=energy.divide_by(len(kept_rows)),
        energy=energy,
        passes=[summarize_pass(*item) for item in enumerate(run.config.temperatures)],
        reasons={name: Cost(**cost) for name, cost in costs.items() if cost["attempts"]},
        superseded=Cost(**compute_cost(superseded)),
    )


def _tabulate(entries: Entries, run: Run) -> NDArray[np.int64]:
    table = np.zeros((4, len(run.config.temperatures), len(REASONS)), np.int64)
    cells = entries["attempt"].astype(np.intp) * len(REASONS) + entries["reason"]
    for row, weights in enumerate((None, entries["tokens"], entries["steps"])):
        table[row].flat = np.bincount(cells, weights, table[row].size)
    return table


def safe_divide(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
