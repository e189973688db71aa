"""Hub teachers and datasets, with the real clients against a loopback server."""

import io
import json
import logging
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub_server import serve_hub

from d3gen.demo.problems import generate_problems
from d3gen.errors import InputError
from d3gen.export.exporter import export_run
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.locate import DEMO_TEACHER, locate_model
from d3gen.run.storage.revisions import get_teacher_reference

MODEL, DATA = "lab/teacher", "lab/problems"
TEACHER_FILES = {path.name: path.read_bytes() for path in DEMO_TEACHER.iterdir()} | {"modeling.py": b"1 / 0"}
CHANGED_CONFIG = json.dumps(json.loads(TEACHER_FILES["config.json"]) | {"rope_theta": 123}).encode()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub(monkeypatch, tmp_path / "cache") as server:
        server.first_commit = server.push(MODEL, TEACHER_FILES)
        yield server


@pytest.fixture
def go_offline(monkeypatch):
    def go_offline():
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    return go_offline


def encode_dataset(suffix, start):
    rows = [
        {"question": question, "answer": answer} for question, answer in generate_problems("test")[start:][:3]
    ]
    if suffix == "jsonl":
        return {"README.md": b"Problems", "train.jsonl": "\n".join(map(json.dumps, rows)).encode()}
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return {"README.md": b"Problems", "train.parquet": buffer.getvalue()}


def remove_commits(run_directory):
    """Leave run.json as 0.1.0 wrote it."""
    manifest = json.loads((run_directory / "run.json").read_text())
    del manifest["hub"], manifest["settings"]["revision"], manifest["settings"]["data_revision"]
    (run_directory / "run.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("revision", [None, "main"])
def test_later_commands_use_the_recorded_commit(hub, generate, go_offline, tmp_path, revision):
    settings = {"model": MODEL, "revision": revision}
    run = generate(tmp_path / "run", limit=2, **settings)
    assert (run.manifest.settings["model"], run.manifest.hub["model"].commit) == (MODEL, hub.first_commit)
    assert sum("/api/" in path and hub.first_commit not in path for path in hub.requests) == 1

    hub.push(MODEL, {"config.json": CHANGED_CONFIG, "tokenizer.json": b"{}"})
    locate_model(MODEL, weights=False)  # moves the cached branch to a snapshot without weights
    assert generate(tmp_path / "run", limit=3, **settings).manifest.hub == run.manifest.hub
    go_offline()
    assert generate(tmp_path / "run", limit=4, **settings).manifest.input.rows == 4
    assert export_run(tmp_path / "run", "tracerl", tmp_path / "rows.json").rows
    assert (
        Checkpoint.open(get_teacher_reference(run.manifest)).compute_digest() == run.manifest.identity.model
    )


def test_revision_selects_a_branch_and_other_weights_are_rejected_on_resume(hub, generate, tmp_path):
    commit = hub.push(MODEL, TEACHER_FILES | {"config.json": CHANGED_CONFIG}, branch="v2")
    assert (
        generate(tmp_path / "run", limit=1, model=MODEL, revision="v2").manifest.hub["model"].commit == commit
    )
    assert generate(tmp_path / "run", limit=1, model=f"{MODEL}@v2").manifest.hub["model"].commit == commit
    with pytest.raises(InputError, match="cannot be resumed"):
        generate(tmp_path / "run", limit=1, model=MODEL, revision="main")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"revision": "v2"}, "--revision needs a hub id"),
        ({"data_revision": "v2"}, "--data-revision needs a hub id"),
        ({"model": MODEL, "revision": "absent"}, "Revision Not Found"),
        ({"model": f"{MODEL}@v1", "revision": "v2"}, "conflicts with"),
    ],
)
def test_invalid_revision_is_rejected(hub, generate, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        generate(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("has_commits", [True, False], ids=["pinned", "0.1.0"])
def test_resume_survives_upstream_commits(hub, generate, go_offline, tmp_path, suffix, has_commits):
    settings = {"model": MODEL, "data": DATA}
    data_commit = hub.push(DATA, encode_dataset(suffix, 0))
    generate(tmp_path / "run", limit=1, **settings)
    if not has_commits:
        remove_commits(tmp_path / "run")
        shutil.rmtree(tmp_path / "cache" / "assets")
    hub.push(MODEL, {"config.json": CHANGED_CONFIG})
    new_commit = hub.push(DATA, encode_dataset(suffix, 3))
    assert generate(tmp_path / "new", limit=1, **settings).manifest.hub["data"].commit == new_commit

    pins = generate(tmp_path / "run", limit=2, **settings).manifest.hub
    assert (pins["model"].commit, pins["data"].commit) == (hub.first_commit, data_commit)
    go_offline()
    questions = {attempt.question for attempt in generate(tmp_path / "run", **settings).attempts()}
    assert questions == {question for question, _ in generate_problems("test")[:3]}


@pytest.mark.parametrize("suffix", [".safetensors", ".jsonl"])
def test_dropped_download_gives_one_message(hub, generate, tmp_path, monkeypatch, suffix):
    hub.push(DATA, encode_dataset("jsonl", 0))
    hub.dropped_suffix = suffix
    with monkeypatch.context() as patch:
        warnings = []
        patch.setattr("time.sleep", lambda seconds: None)
        patch.setattr(logging.getLogger("huggingface_hub").handlers[0], "emit", warnings.append)
        with pytest.raises(InputError, match=r"download failed .*peer closed connection") as raised:
            generate(tmp_path / "run", limit=1, model=MODEL, data=DATA)
    assert "\n" not in str(raised.value) and not warnings
    hub.dropped_suffix = None
    assert generate(tmp_path / "run", limit=1, model=MODEL, data=DATA).manifest.input.rows == 1


def test_code_is_downloaded_only_on_request(hub):
    assert not (locate_model(MODEL) / "modeling.py").exists()
    assert (locate_model(MODEL, code=True) / "modeling.py").exists()


def test_each_source_and_test_set_is_pinned(hub, generate, tmp_path):
    files = encode_dataset("jsonl", 0) | {"test.jsonl": encode_dataset("jsonl", 2)["train.jsonl"]}
    commit = hub.push(DATA, files)
    settings = {"data": [{"data": "demo", "limit": 1}, DATA], "exclude": DATA, "temperatures": [0]}
    generate(tmp_path / "run", limit=2, **settings)
    hub.push(DATA, {"test.jsonl": files["train.jsonl"]})
    run = generate(tmp_path / "run", **settings)
    assert {key: pin.commit for key, pin in run.manifest.hub.items()} == {"data.1": commit, "exclude": commit}
    assert [attempt.id for attempt in run.attempts()] == ["demo:0", f"{DATA}:0", f"{DATA}:1"]
