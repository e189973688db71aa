"""One greedy attempt per problem, verified as in `generate`, in this process and with no run directory."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from d3gen.answers.verifier import VerificationInput, verify_attempt
from d3gen.engine.engine import Engine
from d3gen.errors import InputError
from d3gen.problems.tokenizer import build_prompt_text
from d3gen.records import Decoding, Trajectory, Verdict
from d3gen.run.job import Inputs


@dataclass(frozen=True)
class Generations:
    trajectories: Sequence[Trajectory]  # by problem, then by sample
    verdicts: list[Verdict]
    decoding_seconds: float

    @property
    def accuracy(self) -> float:
        return 100 * sum(verdict.correct for verdict in self.verdicts) / len(self.verdicts)

    @property
    def num_tokens(self) -> int:
        return sum(len(trajectory.output_ids) for trajectory in self.trajectories)

    @property
    def num_forwards(self) -> int:
        return max(1, sum(trajectory.steps for trajectory in self.trajectories))

    @property
    def tokens_per_forward(self) -> float:
        return self.num_tokens / self.num_forwards


class Evaluator:
    def __init__(self, inputs: Inputs) -> None:
        settings, self.problems, self.tokenizer = (
            inputs.settings,
            inputs.mixture.problems,
            inputs.tokenizer,
        )
        self.decoding, self.verifier = settings.to_decoding(), settings.create_verifier(inputs.verifier)
        self.prompts = self.tokenizer.encode(self.problems)
        self.engine = Engine.load(
            inputs.checkpoint.directory,
            settings.device,
            settings.dtype,
            settings.batch_size,
            kernels=settings.kernels,
            quantization=settings.quantization,
            deterministic=settings.deterministic,
        )

    def generate(self, decoding: Decoding) -> Generations:
        start_time = time.perf_counter()
        trajectories = self.engine.generate(self.prompts, decoding)
        seconds = time.perf_counter() - start_time
        texts = [self.tokenizer.decode(trajectory.output_ids) for trajectory in trajectories]
        instruction, finishes = self.tokenizer.instruction, [trajectory.finish for trajectory in trajectories]
        tasks = [
            VerificationInput(item.ground_truth, build_prompt_text(item, instruction), item.row)
            for item in self.problems
        ]
        with ThreadPoolExecutor(self.verifier.num_threads) as pool:
            verdicts = list(pool.map(partial(verify_attempt, self.verifier), texts, tasks, finishes))
        errors = [verdict.error for verdict in verdicts if verdict.error]
        if errors and not any(verdict.reason in ("correct", "wrong") for verdict in verdicts):
            raise InputError(
                f"the verifier {self.verifier.identity} failed on every response, first with: {errors[0]}"
            )
        return Generations(trajectories, verdicts, seconds)

    def warm_up(self) -> None:
        """Decode one block of a full batch, so that no measurement includes kernel compilation."""
        gen_length = min(self.decoding.gen_length, self.decoding.block_length)
        self.engine.generate(
            self.prompts[: self.engine.batch_size], replace(self.decoding, gen_length=gen_length)
        )

    def close(self) -> None:
        self.verifier.close()
        self.engine.close()
