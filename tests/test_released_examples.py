"""A program that follows the manual of 0.1.0 runs unchanged, on a run directory that 0.1.0 wrote."""

import re
import shutil

from support import ROOT, read_jsonl

STORED_RUN = ROOT / "tests" / "run" / "format_1"


def test_python_examples_of_0_1_0_run_unchanged(tmp_path, monkeypatch, capsys):
    text = (ROOT / "tests" / "released_examples.md").read_text()
    examples = dict(re.findall(r"## (\S+)\.md\n\n```python\n(.*?)```", text, re.DOTALL))
    for run_directory in ("runs/demo", "runs/distill-demo/run"):
        shutil.copytree(STORED_RUN, tmp_path / run_directory)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    namespace = {"prompts": [[296]]}  # the energy example leaves them to the reader

    def run_example(page):
        exec(examples.pop(page), namespace)
        return capsys.readouterr().out.splitlines()

    run_example("answers")
    verdict = namespace["verdict"]
    assert (verdict.correct, verdict.reason, verdict.answer) == (True, "correct", r"\dfrac{2}{4}")

    *trajectories, printed_verdict = run_example("architecture")
    assert len(trajectories) == 2 and all(line.endswith(("eos", "length")) for line in trajectories)
    assert printed_verdict == r"True correct \frac{1}{2}"

    run_example("distillation")
    assert any(weight.grad is not None and weight.grad.any() for weight in namespace["model"].parameters())

    assert run_example("energy") == ["None"]
    assert len(list(namespace["trajectories"])) == 1

    expected = [f"{row['id']} {row['step_map']}" for row in read_jsonl(STORED_RUN / "trajectories.jsonl")]
    assert run_example("run-folder") == expected
    assert not examples
