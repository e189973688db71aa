import json

import msgspec
import pytest
from run_directories import create_attempt, write_run

from d3gen.models.locate import DEMO_TEACHER
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.run.storage.manifest import read_manifest


@pytest.fixture(scope="session")
def prompt_tokenizer():
    return PromptTokenizer(DEMO_TEACHER)


@pytest.fixture(scope="session")
def malicious_text():
    return (
        "</script><script>document.title='owned'</script><!-- <img src=x onerror=alert(1)> "
        "\x1b[2J\x1b]0;owned\x07 [bold red]rich[/bold red] [/] :smile: {{ 7*7 }} $\\frac{$"
    )


@pytest.fixture(scope="session")
def create_text_attempt(prompt_tokenizer):
    """An attempt that says `text`, two tokens a step."""

    def make(idx, text, *verdict, **fields):
        ids = prompt_tokenizer.tokenize([text])[0]
        steps = [position // 2 for position in range(len(ids))]
        trajectory = {
            "output_ids": ids,
            "step_map": steps,
            "confidence": [0.9] * len(ids),
            "steps": steps[-1] + 1,
        }
        no_tail = {"tail_ids": [], "tail_step_map": [], "tail_confidence": []}
        return create_attempt(idx, *verdict, **trajectory | no_tail | {"generated_text": text} | fields)

    return make


@pytest.fixture(scope="session")
def write_demo_run(prompt_tokenizer):
    """A run directory made with the demo teacher's tokenizer."""

    def make(directory, attempts, **settings):
        manifest = read_manifest(write_run(directory, attempts, **settings))
        identity = msgspec.structs.replace(manifest.identity, tokenizer=prompt_tokenizer.compute_digest())
        msgspec.structs.replace(manifest, identity=identity).write(directory)
        return directory

    return make


@pytest.fixture(scope="session")
def example_run(tmp_path_factory, write_demo_run, create_text_attempt, prompt_tokenizer, malicious_text):
    """Problem 0 has edits, 1 is malicious, 2 is solved by its retry, and 3 is truncated twice."""
    one, two, three = prompt_tokenizer.tokenize(["123"])[0]
    order = {"step_map": [1, 0, 0], "confidence": [1.0, 0.5, 0.25], "steps": 4}
    tail = {"tail_ids": [one], "tail_step_map": [0], "tail_confidence": [1.0]}
    attempts = [
        create_text_attempt(0, "123", edits=[[2, 1, one, three], [3, 1, two, one]], **order, **tail),
        create_text_attempt(
            1,
            malicious_text,
            id=malicious_text,
            question=malicious_text,
            gt_answer=malicious_text,
            llm_answer=malicious_text,
        ),
        create_text_attempt(2, "wrong", "wrong"),
        create_text_attempt(2, "π ≈ 3 🙂", attempt=1),
        create_text_attempt(3, "on and on", "truncated"),
        create_text_attempt(3, "on and on", "truncated", attempt=1),
    ]
    return write_demo_run(
        tmp_path_factory.mktemp("story") / "run", attempts, instruction=malicious_text, data=malicious_text
    )


@pytest.fixture
def get_metrics(run_cli):
    return lambda *paths: json.loads(run_cli("report", *paths, "--json").out)


@pytest.fixture
def result_files(tmp_path, malicious_text):
    """One file of each kind that is not a run."""
    point = {"tokens_per_forward": 2.5, "seconds": 3, "matmul_share": 0.4, "peak_memory_bytes": 2**30}
    bench = {
        "model": malicious_text,
        "device": "cpu",
        "dtype": "float32",
        "engine": "native",
        "matmul_tflops": 0.08,
    }
    bench["sweep"] = [
        point
        | {
            "batch_size": size,
            "tokens_per_second": speed,
            "joules_per_token": joules,
            "operations": {malicious_text: 1},
        }
        for size, speed, joules in [(64, 900, 0.4), (1, 60, None), (256, 850, 0.5)]
    ]
    points = [
        {
            "threshold": threshold,
            "accuracy": accuracy,
            "tokens_per_forward": rate,
            "tokens_per_second": 99 * rate,
        }
        for threshold, accuracy, rate in [(0.95, 91.5, 2), (0.5, 80, 4)]
    ]
    history = [
        {"step": 1, "loss": 2.0, "learning_rate": 1e-5},
        {"step": 1, f"eval_{malicious_text}_loss": 2.5},
    ]
    files = {
        "bench.json": json.dumps(bench),
        "eval.json": json.dumps(
            {"models": [{"model": name, "aup": 312.5, "points": points} for name in ("_a", malicious_text)]}
        ),
        "trainer_state.json": json.dumps({"log_history": history}),
        "power.tsv": f"relative_time_s\tpower_total_W\tfolder_name\n0\t100\t{malicious_text}\n"
        f"2\t300\t{malicious_text}\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    return {name: tmp_path / name for name in files}
