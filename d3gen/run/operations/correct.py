"""Brings a run's records up to date with an input that has changed since they were decoded."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import numpy as np
from msgspec.structs import replace

from d3gen.answers.verifier import VerificationInput, compute_verdict_fields, compute_verifier_digest
from d3gen.errors import InputError
from d3gen.problems.tokenizer import build_prompt_text
from d3gen.records import Attempt, Problem
from d3gen.run.job import Job
from d3gen.run.reading import READ_BATCH_SIZE, Run
from d3gen.run.storage.index import Entries
from d3gen.run.storage.layout import PARTS_DIRECTORY, SUMMARY_FILE
from d3gen.run.storage.manifest import Manifest, record_launch
from d3gen.run.storage.outcomes import REASON_CODES
from d3gen.run.storage.parts import JsonlWriter
from d3gen.run.storage.resume import format_input_changes, has_same_verifier, read_resumed_manifest


def find_outdated_records(job: Job) -> tuple[Run, Entries] | None:
    """The records whose ground truth, row or verifier changed. Raises if a record's prompt or id did."""
    stored = read_resumed_manifest(job.run_directory)
    if stored is None or (
        stored.identity.data == job.manifest.identity.data and has_same_verifier(stored, job.manifest)
    ):
        return None
    run, positions = Run(job.run_directory, stored), []
    _check_verifier(run, job.manifest)
    problems = {problem.idx: problem for problem in job.problems}
    for position, record in enumerate(run.read_records(run.latest)):
        if change := _describe_change(record, problem := problems.get(record.idx)):
            raise InputError(
                f"{job.run_directory} cannot be resumed with this input: the decoded problem "
                f"{record.id[:60]!r} ({record.question[:60]!r}) {change}; "
                f"{format_input_changes(stored, job.manifest)}. "
                "Rows may be appended and ground truths corrected; for other changes, give another --out"
            )
        if problem and ((record.extra or {}) != problem.extra or _is_verdict_outdated(record, problem, job)):
            positions.append(position)
    return (run, run.latest[positions]) if positions else None


def _describe_change(record: Attempt, problem: Problem | None) -> str | None:
    """Why `record` is no attempt at `problem`, if it is not."""
    if problem is None:
        return "is no longer selected"
    prompt = record.question, tuple(record.history or ()), bool(record.omit_instruction)
    if prompt != (problem.question, problem.history, problem.omit_instruction):
        return f"now has another prompt ({problem.question[:60]!r})"
    return f"now has the id {problem.id[:60]!r}" if problem.id != record.id else None


def _check_verifier(run: Run, requested: Manifest) -> None:
    """A custom verifier may replace one that has given no verdict, such as a broken one."""
    has_verdicts = np.isin(run.latest["reason"], [REASON_CODES["correct"], REASON_CODES["wrong"]]).any()
    if not has_same_verifier(run.manifest, requested) and has_verdicts:
        raise InputError(
            f"{run.directory} cannot be resumed: its verifier is {run.manifest.verifier or 'math'}, "
            f"not {requested.verifier or 'math'}. Give that one, or change it with d3gen verify --verifier"
        )


def _is_verdict_outdated(record: Attempt, problem: Problem, job: Job) -> bool:
    digest = compute_verifier_digest(job.manifest.verifier, problem.row)
    return (record.gt_answer, record.verifier_digest) != (problem.ground_truth, digest)


def correct_records(job: Job, manifest: Manifest) -> tuple[Manifest, int]:
    """Verify outdated records again and append them, decoding nothing. The caller holds the run lock."""
    if not (outdated := find_outdated_records(job)):
        return manifest, 0
    (run, entries), problems = outdated, {problem.idx: problem for problem in job.problems}

    def correct_record(record: Attempt, gen_length: int) -> Attempt:
        record, problem = replace(record, gen_length=gen_length), problems[record.idx]
        if _is_verdict_outdated(record, problem, job):
            question = build_prompt_text(problem, job.settings.instruction)
            task = VerificationInput(problem.ground_truth, question, problem.row)
            record = replace(
                record, **compute_verdict_fields(verifier, record.generated_text, task, record.finish)
            )
        return replace(record, gt_answer=problem.ground_truth, extra=problem.extra or msgspec.UNSET)

    # Until the caller writes the real digest, no input matches, so a kill leads to another comparison.
    interim = replace(manifest, identity=replace(manifest.identity, data=""))
    launches = record_launch(job.run_directory, interim, "verify", workers=1).launches
    (job.run_directory / SUMMARY_FILE).unlink(missing_ok=True)
    part = JsonlWriter(job.run_directory / PARTS_DIRECTORY / launches[-1].get_file_name(0))
    verifier = job.settings.create_verifier(job.manifest.verifier)
    with closing(part), closing(verifier), ThreadPoolExecutor(verifier.num_threads) as pool:
        for start in range(0, len(entries), READ_BATCH_SIZE):
            batch = entries[start : start + READ_BATCH_SIZE]
            for record in pool.map(correct_record, run.read_records(batch), batch["gen_length"].tolist()):
                part.append(record)
    return replace(manifest, launches=launches), len(entries)
