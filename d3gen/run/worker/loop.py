"""The worker loop: claim tasks, decode them, then verify, write and retry each attempt."""

import logging
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

import msgspec

from d3gen.answers.verifier import VerificationInput, Verifier, compute_verdict_fields
from d3gen.engine.interface import RequestStream
from d3gen.engine.sequence_state import create_failed_trajectory
from d3gen.errors import RequestTooLong
from d3gen.problems.tokenizer import build_prompt_text
from d3gen.records import Attempt, Reason, Request, Trajectory
from d3gen.run.job import Job
from d3gen.run.metrics.progress import Progress
from d3gen.run.storage.manifest import AttemptConfig
from d3gen.run.storage.outcomes import DONE, MISSING, REASON_CODES, OutcomeTable
from d3gen.run.storage.parts import JsonlWriter
from d3gen.run.work_queue import WorkQueue

logger = logging.getLogger(__name__)

MAX_PENDING_VERDICTS = 2048  # above this, no more tasks are claimed


class WorkerLoop:
    """One thread calls `run`, and only that thread touches the stream and the outcomes."""

    def __init__(
        self,
        job: Job,
        config: AttemptConfig,
        outcomes: OutcomeTable,
        queue: WorkQueue,
        verifier: Verifier,
        part: JsonlWriter,
    ) -> None:
        self.queue, self.part = queue, part
        self.progress = Progress.create_empty(len(config.temperatures))
        self.saved_steps: Counter[tuple[int, Reason]] = Counter()  # by attempt and reason
        self.stop_event = threading.Event()
        self.finished_steps = self._num_pending_verdicts = 0
        self._job, self._config, self._outcomes, self._verifier = job, config, outcomes, verifier
        self._problems = {problem.idx: problem for problem in job.problems}
        self._verifier_threads = ThreadPoolExecutor(verifier.num_threads, "verifier")
        self._written: SimpleQueue[Future[tuple[Request, Attempt]]] = SimpleQueue()

    def run(self, stream: RequestStream) -> None:
        while not self.stop_event.is_set():
            self._collect_verdicts(stream)
            self._claim_tasks(stream)
            if len(stream):
                for request, trajectory in stream.step():
                    self._start_verification(request, trajectory)
            elif self.queue.is_exhausted and not self.queue.num_in_flight:
                return

    def close(self) -> None:
        """Waits until every decoded attempt is in the part."""
        with closing(self.part):
            self._verifier_threads.shutdown()

    def _claim_tasks(self, stream: RequestStream) -> None:
        capacity = stream.capacity if self._num_pending_verdicts < MAX_PENDING_VERDICTS else 0
        if tasks := self.queue.claim_tasks(capacity):
            prompts = self._job.tokenizer.encode([self._problems[idx] for idx, _ in tasks])
            for (idx, sample), prompt_ids in zip(tasks, prompts, strict=True):
                attempt = int(self._outcomes.get_next_attempt(self._outcomes.codes[idx, sample]))
                attempts = range(
                    attempt, len(self._config.temperatures) if self._config.retry_on else attempt + 1
                )
                first, *later = (self._config.get_temperature(sample, index) for index in attempts)
                self._submit(
                    stream,
                    Request(prompt_ids, first, (idx, sample, attempt), retry_temperatures=tuple(later)),
                )

    def _submit(self, stream: RequestStream, request: Request, high_priority: bool = False) -> None:
        try:
            stream.submit(request, high_priority)
        except RequestTooLong as error:
            logger.warning("recorded as too_long: %s", error)
            self._start_verification(request, create_failed_trajectory("too_long"))

    def _start_verification(self, request: Request, trajectory: Trajectory) -> None:
        self._num_pending_verdicts += 1
        self.finished_steps += trajectory.steps - request.num_shared_steps
        future = self._verifier_threads.submit(self._verify_and_write, request, trajectory)
        future.add_done_callback(self._written.put)

    def _verify_and_write(self, request: Request, trajectory: Trajectory) -> tuple[Request, Attempt]:
        """Runs in a verifier thread, so that decoding never waits for the verifier or the disk."""
        problem, text = self._problems[request.key[0]], self._job.tokenizer.decode(trajectory.output_ids)
        question = build_prompt_text(problem, self._job.settings.instruction)
        task = VerificationInput(problem.ground_truth, question, problem.row)
        record = Attempt(
            id=problem.id,
            idx=problem.idx,
            sample=request.key[1],
            attempt=request.key[2],
            temperature=request.temperature,
            question=problem.question,
            gt_answer=problem.ground_truth,
            prompt_ids=list(request.prompt_ids),
            gen_length=self._config.gen_length,
            generated_text=text,
            source=problem.source or msgspec.UNSET,
            extra=problem.extra or msgspec.UNSET,
            history=list(problem.history) or msgspec.UNSET,
            omit_instruction=problem.omit_instruction or msgspec.UNSET,
            **msgspec.structs.asdict(trajectory),
            **compute_verdict_fields(self._verifier, text, task, trajectory.finish),
        )
        self.part.append(record)
        return request, record

    def _collect_verdicts(self, stream: RequestStream) -> None:
        """With nothing to decode, blocks briefly for the first verdict."""
        with suppress(Empty):
            is_idle = not len(stream)
            while self._num_pending_verdicts:
                self._finish_or_retry(stream, *self._written.get(block=is_idle, timeout=0.01).result())
                is_idle = False

    def _finish_or_retry(self, stream: RequestStream, request: Request, record: Attempt) -> None:
        self._num_pending_verdicts -= 1
        if request.num_shared_steps:
            self.saved_steps[record.attempt, record.reason] += request.num_shared_steps
        codes = self._outcomes.codes[record.idx, record.sample]
        previous_codes = set(codes.tolist())  # may include later attempts, if this one was decoded again
        if previous_codes == {MISSING}:
            self.progress.tried += 1
            self.progress.graded += record.is_graded
        self.progress.correct += record.is_correct and REASON_CODES["correct"] not in previous_codes
        self.progress.kept += record.is_correct and self.queue.count_kept(record)
        codes[record.attempt] = REASON_CODES[record.reason]
        next_attempt = int(self._outcomes.get_next_attempt(codes))
        self.progress.count_attempt(record, record.reason in self._config.retry_on, next_attempt)
        if next_attempt == DONE:
            self.queue.finish_task()
        else:
            # The record is written, so a kill from here on only loses the prefix: the retry is decoded whole.
            for _ in range(next_attempt - record.attempt):
                request = request.create_retry()
            self._submit(stream, request, high_priority=True)
