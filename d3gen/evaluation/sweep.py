"""Evaluates each model at each threshold, in this process or as one ordinary run per pair."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from d3gen.config import Settings
from d3gen.errors import InputError
from d3gen.evaluation import statistics
from d3gen.evaluation.evaluator import Evaluator, Generations
from d3gen.evaluation.results import Curve, Evaluation, Point, compute_aup
from d3gen.models.provenance import hash_question, read_teacher_digest, read_training_problems
from d3gen.problems.source import expand_entries
from d3gen.records import Verdict
from d3gen.run.job import Inputs, load_inputs
from d3gen.run.launch import launch_job
from d3gen.run.reading import Run

DEFAULT_THRESHOLDS = {
    "threshold": (0.99, 0.95, 0.9, 0.8, 0.7, 0.5),
    "entropy_threshold": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
}


def evaluate_models(
    models: Sequence[Settings],
    thresholds: Sequence[float] | None,
    log: Callable[[str], None],
    output_directory: Path | None = None,
    allow_training_problems: bool = False,
) -> Evaluation:
    """The settings differ only in `model`. All are validated before the first model loads."""
    all_inputs = [load_inputs(settings) for settings in models]
    for warning in all_inputs[0].mixture.list_warnings():
        log(warning)
    curves = [Curve(settings.model, None, []) for settings in models]
    for curve, inputs in zip(curves, all_inputs, strict=True):
        if inputs.checkpoint.family.threshold_rule == "entropy":
            curve.setting = "entropy_threshold"
        elif thresholds and (largest := max(thresholds)) > 1:
            raise InputError(f"--thresholds takes numbers from 0 to 1 for {curve.model}, not {largest:g}")
        curve.training_problems = _count_training_problems(inputs, allow_training_problems)
    digests = [inputs.checkpoint.compute_digest() for inputs in all_inputs]
    teachers = [read_teacher_digest(inputs.checkpoint.directory) for inputs in all_inputs]
    names = [Path(settings.model).name or "model" for settings in models]

    scores: list[list[NDArray[np.float64]]] = [[] for _ in models]  # [model][threshold][problem]
    for index, (curve, inputs) in enumerate(zip(curves, all_inputs, strict=True)):
        values = thresholds or DEFAULT_THRESHOLDS[curve.setting]
        if output_directory:
            name = names[index] if names.count(names[index]) == 1 else f"{names[index]}-{digests[index][:8]}"
            results = _generate_runs(models[index], curve.setting, values, output_directory / name)
        else:
            results = _generate_in_process(inputs, curve.setting, values)
        for threshold, result in zip(values, results, strict=True):
            outcomes = np.array([verdict.correct for verdict in result.verdicts])
            is_correct = outcomes.reshape(-1, inputs.settings.samples)
            scores[index].append(is_correct.mean(1))
            curve.points.append(_create_point(threshold, result, is_correct, inputs))
            log(
                f"{curve.model} at {threshold:g}: {result.accuracy:.1f}% correct, "
                f"{result.tokens_per_forward:.2f} tokens per forward"
            )

    ymax = max(point.accuracy for curve in curves for point in curve.points)
    for index, curve in enumerate(curves):
        curve.aup = compute_aup([(point.tokens_per_forward, point.accuracy) for point in curve.points], ymax)
        d3llm_points = [(point.d3llm_tokens_per_forward or 0.0, point.accuracy) for point in curve.points]
        curve.d3llm_aup = compute_aup(d3llm_points, ymax)
        if (teacher := teachers[index]) and teacher in digests:
            baseline = digests.index(teacher)
        else:
            baseline = index if digests[index] in teachers else 0  # a teacher has no baseline
        if baseline != index and curves[baseline].setting == curve.setting:
            curve.baseline = curves[baseline].model
            for point, differences in zip(
                curve.points, np.subtract(scores[index], scores[baseline]), strict=True
            ):
                point.accuracy_difference = 100 * float(differences.mean())
                point.accuracy_difference_interval = statistics.compute_difference_interval(differences)
    data = ", ".join(entry["data"] for entry in expand_entries(models[0].data))
    gen_length = max(inputs.settings.gen_length for inputs in all_inputs)
    return Evaluation(data, len(scores[0][0]), gen_length, ymax, curves)


def _count_training_problems(inputs: Inputs, is_allowed: bool) -> int:
    trained_on = read_training_problems(inputs.checkpoint.directory)
    problems = inputs.mixture.problems
    matches = [problem for problem in problems if hash_question(problem.question) in trained_on]
    if matches and not is_allowed:
        raise InputError(
            f"{inputs.settings.model} was trained on {len(matches):,} of these {len(problems):,} problems, "
            f"starting with id {matches[0].id}; evaluate on other data, or pass --allow-training-problems"
        )
    return len(matches)


def _generate_in_process(inputs: Inputs, setting: str, thresholds: Sequence[float]) -> Iterator[Generations]:
    with closing(Evaluator(inputs)) as evaluator:
        evaluator.warm_up()
        for threshold in thresholds:
            yield evaluator.generate(inputs.settings.model_copy(update={setting: threshold}).to_decoding())


def _generate_runs(
    settings: Settings, setting: str, thresholds: Sequence[float], directory: Path
) -> Iterator[Generations]:
    """One attempt per sample, with no retry. pass@k needs every sample at the same temperature."""
    temperature = settings.sample_temperature if settings.samples > 1 else 0.0
    for threshold in thresholds:
        run_directory = directory / f"threshold-{threshold}"
        update = {setting: threshold, "out": run_directory, "temperatures": (temperature,)}
        summary = launch_job(settings.model_copy(update=update))
        records = list(Run(run_directory).attempts())
        verdicts = [Verdict(record.reason, record.llm_answer) for record in records]
        yield Generations(records, verdicts, summary.seconds)


def _create_point(
    threshold: float, result: Generations, is_correct: NDArray[np.bool_], inputs: Inputs
) -> Point:
    eos_id = inputs.tokenizer.hf_tokenizer.eos_token_id
    num_eos_tokens = sum(trajectory.output_ids.count(eos_id) for trajectory in result.trajectories)
    num_tail_tokens = sum(len(trajectory.tail_ids) for trajectory in result.trajectories)
    return Point(
        threshold=threshold,
        accuracy=result.accuracy,
        tokens_per_forward=result.tokens_per_forward,
        tokens_per_second=result.num_tokens / result.decoding_seconds if result.decoding_seconds else 0.0,
        reasons=dict(Counter(verdict.reason for verdict in result.verdicts).most_common()),
        accuracy_interval=statistics.compute_accuracy_interval(is_correct.mean(1)),
        pass_at_k=statistics.compute_pass_at_k(is_correct) if is_correct.shape[1] > 1 else None,
        d3llm_tokens_per_forward=(result.num_tokens - num_eos_tokens) / result.num_forwards,
        unmasked_per_forward=(result.num_tokens + num_tail_tokens) / result.num_forwards,
    )
