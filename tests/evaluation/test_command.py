"""`d3gen eval` on the demo teacher, against what the public interface gives for the same problems."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support import d3gen
from typer.testing import CliRunner

from d3gen import Decoding, Engine, InputError, check_answer
from d3gen.cli import build_app
from d3gen.demo.problems import generate_problems
from d3gen.evaluation.results import compute_aup
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.provenance import hash_question
from d3gen.problems.tokenizer import PromptTokenizer, resolve_special_ids
from d3gen.report.inputs import read_input
from d3gen.run.reading import Run

PROBLEMS = 6
SMALL = ["--data", "demo:test", "--limit", str(PROBLEMS), "--gen-length", "128", "--device", "cpu"]


def override_flags(*arguments):
    flags = [*SMALL, *arguments]
    return [item for pair in dict(zip(flags[::2], flags[1::2], strict=True)).items() for item in pair]


def run_eval(*arguments):
    app = build_app(("eval",))
    return CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """The demo teacher, and a copy whose logits overflow."""
    directory = tmp_path_factory.mktemp("eval")
    broken = shutil.copytree(Checkpoint.open("demo").directory, directory / "broken")
    tensors = load_file(broken / "model.safetensors")
    save_file({name: tensor * float("nan") for name, tensor in tensors.items()}, broken / "model.safetensors")
    models = ["--model", broken, "--model", "demo"]
    result = d3gen(
        "eval", *models, *SMALL, "--thresholds", "0.95,0.3", "--json", "--to", directory / "eval.json"
    )
    return json.loads(result.stdout), directory / "eval.json"


def test_each_point_is_what_the_engine_and_the_verifier_give(compared):
    checkpoint, problems = Checkpoint.open("demo"), generate_problems("test")[:PROBLEMS]
    prompt_tokenizer, engine = PromptTokenizer(checkpoint.directory), Engine.load("demo", device="cpu")
    mask_id, eos_ids = resolve_special_ids(
        prompt_tokenizer, checkpoint.family, None, None, checkpoint.model_config.vocab_size
    )
    points = compared[0]["models"][1]["points"]
    assert [point["threshold"] for point in points] == [0.95, 0.3]
    for point in points:
        decoding = Decoding(mask_id=mask_id, eos_ids=eos_ids, gen_length=128, threshold=point["threshold"])
        trajectories = engine.generate(
            prompt_tokenizer.encode([question for question, _ in problems]), decoding
        )
        correct = sum(
            trajectory.finish == "eos"
            and check_answer(prompt_tokenizer.decode(trajectory.output_ids), ground_truth).correct
            for trajectory, (_, ground_truth) in zip(trajectories, problems, strict=True)
        )
        tokens, steps = (
            sum(len(trajectory.output_ids) for trajectory in trajectories),
            sum(trajectory.steps for trajectory in trajectories),
        )
        assert point["accuracy"] == pytest.approx(100 * correct / PROBLEMS)
        assert point["tokens_per_forward"] == pytest.approx(tokens / steps)
        assert point["tokens_per_second"] > 0
        assert sum(point["reasons"].values()) == PROBLEMS
    assert points[0]["accuracy"] > 0
    assert points[0]["tokens_per_forward"] < points[1]["tokens_per_forward"]


def test_all_models_are_scored_against_one_ymax(compared):
    broken, demo = compared[0]["models"]
    ymax = max(point["accuracy"] for point in demo["points"])
    assert compared[0]["ymax"] == ymax
    assert demo["aup"] == compute_aup(
        [(point["tokens_per_forward"], point["accuracy"]) for point in demo["points"]], ymax
    )
    assert (broken["aup"], broken["points"][0]["reasons"]) == (0, {"non_finite": PROBLEMS})


def test_file_holds_the_same_json_and_report_reads_it(compared):
    printed, path = compared
    assert json.loads(path.read_text()) == printed
    assert read_input(path).get_metrics()["best_accuracy"] == printed["ymax"]


def test_table_names_ymax_and_counts_truncated_answers():
    table = run_eval("--model", "demo", *override_flags("--gen-length", 8, "--thresholds", "0.5,0.5")).stdout
    assert "demo: AUP 0.0 (ymax 0.0%)" in table
    assert table.count(f"{PROBLEMS} truncated") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--thresholds", "0.9,high"], "numbers from 0 to 1"),
        (["--thresholds", "95"], "numbers from 0 to 1"),
        (["--thresholds", "nan"], "numbers from 0 to 1"),
        (["--limit", "0"], "--limit"),
        (["--model", "/no/such/student"], "/no/such/student"),
        (["--to", "/no/such/directory/eval.json"], "existing directory"),
        (["--data", __file__, "--to", __file__], "would overwrite the input"),
    ],
)
def test_bad_input_is_rejected_before_any_model_loads(arguments, message, monkeypatch):
    monkeypatch.delattr(Engine, "load")
    with pytest.raises(InputError, match=message):
        run_eval("--model", "demo", *override_flags(*arguments))


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """The demo teacher's weights with a permuted head, recorded as trained on the third test problem."""
    teacher = Checkpoint.open("demo")
    directory = shutil.copytree(teacher.directory, tmp_path_factory.mktemp("models") / "student")
    tensors = load_file(directory / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(1, 0)
    save_file(tensors, directory / "model.safetensors")
    (directory / "distill.json").write_text(json.dumps({"teacher": teacher.compute_digest()}))
    question = "  " + generate_problems("test")[2][0].upper()
    (directory / "training_problems.json").write_text(json.dumps([hash_question(question)]))
    return directory


def test_student_is_not_evaluated_on_its_training_problems_unless_allowed(student):
    arguments = ["--model", student, "--model", "demo", *override_flags("--thresholds", "0.5"), "--json"]
    with pytest.raises(InputError, match="trained on 1 of these 6 problems, starting with id 2"):
        run_eval(*arguments)
    trained, teacher = json.loads(run_eval(*arguments, "--allow-training-problems").stdout)["models"]
    assert (trained["training_problems"], trained["baseline"], teacher["baseline"]) == (1, "demo", None)
    [point], [teacher_point] = trained["points"], teacher["points"]
    assert point["accuracy_difference"] == pytest.approx(-teacher_point["accuracy"]) != 0
    low, high = point["accuracy_difference_interval"]
    assert low < point["accuracy_difference"] < high


def test_one_token_per_step_unmasks_one_position_per_forward():
    result = run_eval("--model", "demo", *override_flags("--thresholds", "1", "--limit", 2), "--json")
    [point] = json.loads(result.stdout)["models"][0]["points"]
    assert (
        point["d3llm_tokens_per_forward"] <= point["tokens_per_forward"] < point["unmasked_per_forward"] == 1
    )


def test_out_keeps_ordinary_runs_with_pass_at_k_and_resumes(tmp_path):
    arguments = ["--model", "demo", *override_flags("--thresholds", 0.9, "--samples", 3), "--out", tmp_path]
    result = json.loads(run_eval(*arguments, "--json").stdout)
    run = Run(tmp_path / "demo" / "threshold-0.9")
    records = list(run.attempts())
    assert len(records) == 3 * PROBLEMS and {record.temperature for record in records} == {0.7}
    [point] = result["models"][0]["points"]
    assert point["pass_at_k"]["1"] == pytest.approx(point["accuracy"])
    assert point["pass_at_k"]["3"] == pytest.approx(
        100 * len({r.idx for r in records if r.is_correct}) / PROBLEMS
    )
    assert point["accuracy_interval"][0] < point["accuracy"] < point["accuracy_interval"][1]
    assert "pass@3" in run_eval(*arguments).stdout
    assert Run(run.directory).entries.tolist() == run.entries.tolist()  # nothing was decoded again
    assert json.loads((tmp_path / "eval.json").read_text()) == result
