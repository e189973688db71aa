"""`d3gen verify`: verifies the stored responses again. Changed records are appended in a new part."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from d3gen.answers.verifier import VerificationInput, Verifier, compute_verdict_fields
from d3gen.config import validate_settings
from d3gen.errors import InputError
from d3gen.problems.tokenizer import build_prompt_text
from d3gen.records import Attempt, Problem, Reason
from d3gen.run.job import load_run_problems
from d3gen.run.metrics.summary import Summary
from d3gen.run.operations.merge import open_for_merge, write_results
from d3gen.run.reading import READ_BATCH_SIZE, Run
from d3gen.run.storage.index import Entries
from d3gen.run.storage.layout import PARTS_DIRECTORY, SUMMARY_FILE
from d3gen.run.storage.lock import lock_run_directory
from d3gen.run.storage.manifest import read_manifest, record_launch
from d3gen.run.storage.parts import JsonlWriter
from d3gen.utils.formatting import escape_controls

MAX_EXAMPLES = 20


class VerdictChange(msgspec.Struct, frozen=True):
    id: str
    sample: int
    attempt: int
    before: Reason
    after: Reason
    answer: str | None
    gold: str | None


class VerificationResult(msgspec.Struct, frozen=True):
    checked: int
    changed: int
    changes: dict[str, int]  # "wrong -> correct": count
    examples: list[VerdictChange]
    summary: Summary

    def __str__(self) -> str:
        lines = [f"Checked {self.checked:,} attempts: {self.changed:,} changed."]
        lines += [f"  {change}: {count:,}" for change, count in self.changes.items()]
        lines += [
            f"  id {c.id[:40]!r} sample {c.sample} attempt {c.attempt}: {c.before} -> {c.after}, "
            f"answer {(c.answer or '')[:40]!r}, expected {(c.gold or '')[:40]!r}"
            for c in self.examples
        ]
        return escape_controls("\n".join(lines))


def verify_run(run_directory: Path, verifier: Verifier) -> VerificationResult:
    read_manifest(run_directory)  # locking would create a missing directory
    changes: Counter[str] = Counter()
    examples: list[VerdictChange] = []
    with lock_run_directory(run_directory):
        run = open_for_merge(run_directory)
        problems = _load_problems(run, verifier.identity.name) if verifier.identity else {}
        manifest = replace(
            record_launch(run_directory, run.manifest, "verify", workers=1), verifier=verifier.identity
        )
        has_new_records = False
        with closing(
            JsonlWriter(run_directory / PARTS_DIRECTORY / manifest.launches[-1].get_file_name(0))
        ) as part:
            for previous, record in _find_changes(run, verifier, problems):
                if not has_new_records:
                    has_new_records = True
                    (run_directory / SUMMARY_FILE).unlink(missing_ok=True)
                    if verifier.identity != run.manifest.verifier:
                        # With no data digest, a resume after a kill verifies the remaining records.
                        replace(manifest, identity=replace(manifest.identity, data="")).write(run_directory)
                part.append(record)
                if (previous.reason, previous.llm_answer) == (record.reason, record.llm_answer):
                    continue
                changes[f"{previous.reason} -> {record.reason}"] += 1
                if len(examples) < MAX_EXAMPLES:
                    verdicts = previous.reason, record.reason, record.llm_answer, record.gt_answer
                    examples.append(VerdictChange(record.id, record.sample, record.attempt, *verdicts))
        manifest.write(run_directory)
        summary = write_results(Run(run_directory) if has_new_records else run)
    return VerificationResult(len(run.latest), changes.total(), changes, examples, summary)


def _load_problems(run: Run, verifier_name: str) -> dict[int, Problem]:
    """Records do not hold the whole input row, so a custom verifier needs the input."""
    settings = validate_settings(run.manifest.settings | {"out": run.directory})
    try:
        problems = load_run_problems(settings.model_copy(update={"verifier": verifier_name}))
    except InputError as error:
        raise InputError(f"a custom verifier needs the rows of the run's input: {error}") from error
    problems_by_idx = {problem.idx: problem for problem in problems}
    for record in run.read_records(run.latest[np.unique(run.latest["idx"], return_index=True)[1]]):
        problem = problems_by_idx.get(record.idx)
        if problem is None or (problem.id, problem.question) != (record.id, record.question):
            raise InputError(
                f"the run's input no longer has the problem {record.id[:60]!r} as it was decoded"
            )
    return problems_by_idx


def _find_changes(
    run: Run, verifier: Verifier, problems: dict[int, Problem]
) -> Iterator[tuple[Attempt, Attempt]]:
    """Each changed record, before and after. A new verdict can make a superseded retry count again."""

    def verify_chunk(entries: Entries) -> list[tuple[Attempt, Attempt]]:
        changes = []
        for record, gen_length in zip(run.read_records(entries), entries["gen_length"].tolist(), strict=True):
            question = build_prompt_text(record, run.manifest.settings["instruction"])
            task = VerificationInput(
                record.gt_answer, question, problems[record.idx].row if problems else None
            )
            fields = compute_verdict_fields(verifier, record.generated_text, task, record.finish)
            # A failure depends on this machine, so it overrides no verdict of the same verifier.
            if (
                fields["reason"] in ("timeout", "error")
                and fields["verifier_digest"] == record.verifier_digest
            ):
                continue
            if any(getattr(record, name) != value for name, value in fields.items()):
                changes.append((record, replace(record, gen_length=gen_length, **fields)))
        return changes

    with ThreadPoolExecutor(verifier.num_threads) as pool:
        for start in range(0, len(run.latest), READ_BATCH_SIZE):
            # One chunk per thread: submitting a single record costs more than most verifications.
            chunks = np.array_split(run.latest[start : start + READ_BATCH_SIZE], verifier.num_threads)
            for changes in pool.map(verify_chunk, chunks):
                yield from changes
