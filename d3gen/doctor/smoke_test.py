"""Decode eight easy problems, to check that a checkpoint, its chat template and its special ids agree."""

from collections import Counter
from functools import partial

from d3gen.doctor.results import CheckResult, Completion, SmokeTestResult
from d3gen.evaluation.evaluator import Evaluator
from d3gen.records import Reason

SMOKE_SETTINGS = {"data": "demo:test", "limit": 8, "batch_size": 8}
MIN_CORRECT = 4  # a working teacher solves most of them, and a misloaded one none

_ADVICE: dict[Reason, str] = {
    "truncated": "Answers do not end. Raise --gen-length, or check --eos-ids and --mask-id.",
    "non_finite": "The logits are not finite. If --dtype float32 does not help, the weights are corrupt.",
    "too_long": "The prompt fills the model's context. Check max_position_embeddings, and --instruction.",
    "no_answer": "Answers have no box. Check that the prompt has the model's chat markup and asks for one.",
}
_DEFAULT_ADVICE = "If the texts are garbled, check --mask-id and --block-length, and try --kernels plain."


def run_smoke_test(evaluator: Evaluator) -> SmokeTestResult:
    decode, decoding = partial(evaluator.tokenizer.decode, special=True), evaluator.decoding
    generations = evaluator.generate(decoding)
    rows = zip(evaluator.problems, generations.trajectories, generations.verdicts, strict=True)
    completions = [
        Completion(
            problem.question,
            decode(trajectory.output_ids),
            trajectory.finish,
            len(trajectory.output_ids),
            trajectory.steps,
            verdict.answer,
            problem.ground_truth,
            verdict.reason,
        )
        for problem, trajectory, verdict in rows
    ]
    return SmokeTestResult(
        prompt=decode(evaluator.prompts[0]),
        prompt_ids=evaluator.prompts[0],
        mask_id=decoding.mask_id,
        eos_ids=list(decoding.eos_ids),
        token_strings={token: decode([token]) for token in (decoding.mask_id, *decoding.eos_ids)},
        completions=completions,
        accuracy=generations.accuracy,
        tokens_per_forward=generations.tokens_per_forward,
    )


def check_smoke_test(result: SmokeTestResult) -> CheckResult:
    failures = Counter(row.reason for row in result.completions if row.reason != "correct")
    num_correct = len(result.completions) - failures.total()
    counts = "".join(f", {count} {reason}" for reason, count in failures.most_common())
    message = (
        f"{num_correct} of {len(result.completions)} correct{counts}; "
        f"{result.tokens_per_forward:.2f} tokens per forward (output tokens over denoising steps)"
    )
    if num_correct >= MIN_CORRECT and not failures["non_finite"]:
        return CheckResult("decoding", "ok", message)
    reason = "non_finite" if failures["non_finite"] else failures.most_common(1)[0][0]
    return CheckResult("decoding", "problem", message, _ADVICE.get(reason, _DEFAULT_ADVICE))
