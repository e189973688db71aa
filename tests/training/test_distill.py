import json
import multiprocessing
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock
from hub_server import serve_hub
from peft import PeftModel
from reference_model import create_additive_mask, load_glm4_moe
from run_directories import create_attempt, write_run
from safetensors.torch import load_file
from shapes import compute_block_logits
from support import GOLDEN, ROOT, d3gen
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from torch.distributed.elastic.utils.distributed import get_free_port
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.dynamic_module_utils import get_relative_import_files

from d3gen.config import load_settings
from d3gen.errors import InputError, Stopped
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.transformer import DecoderLayer
from d3gen.models.weights import load_network
from d3gen.run.storage.manifest import read_manifest
from d3gen.training import distill as distill_module
from d3gen.training.settings import DistillSettings

LARGE_CONFIG = ROOT / "configs" / "distill-llada2-mini.yaml"
SHORT = {"max_steps": 12, "batch_size": 4, "save_steps": 3, "log_steps": 3, "learning_rate": 0.0002}
LORA = {"lora_rank": 4, "lora_alpha": 8, "learning_rate": 0.002}


def distill(run, out, **settings):
    distill_module.distill([run], out, DistillSettings(device="cpu", **SHORT | settings))


def launch_two_ranks(run, out, **settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (SHORT | settings).items()]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [*torchrun, "-m", "d3gen", "distill", run, "--out", out, "--device=cpu", *flags]
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)


@contextmanager
def fork_two_ranks(run, out, settings):
    """Two ranks that skip the imports, which are most of a launch's time."""
    multiprocessing.set_forkserver_preload([distill_module.__name__])
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(get_free_port())}
    ranks = start_processes(
        "distill",
        distill_module.distill,
        args=dict.fromkeys((0, 1), ([run], out, settings.model_copy(update={"device": "cpu"}))),
        envs={rank: group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in (0, 1)},
        logs_specs=DefaultLogsSpecs(str(out.with_name("logs"))),
        start_method="forkserver",
    )
    try:
        yield ranks
    finally:
        ranks.close()


def wait_for_checkpoint(out, running):
    while not any(out.glob("checkpoint-*/whole")):
        assert running()
        time.sleep(0.01)


def read_losses(student, key):
    history = json.loads((student / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[key] for entry in history if key in entry}


def load_weights(student):
    return load_file(student / "model.safetensors")


def assert_same_student(one, other):
    for key in ("loss", "eval_loss"):
        assert read_losses(one, key) == pytest.approx(read_losses(other, key), rel=1e-3)
    torch.testing.assert_close(load_weights(one), load_weights(other), atol=1e-4, rtol=1e-2)


@pytest.fixture(scope="module")
def student(run, tmp_path_factory):
    """Trained in one process, on micro-batches of the size that each of two ranks has."""
    out = tmp_path_factory.mktemp("student")
    distill(run, out, micro_batch_size=2)
    return out


def test_student_learns_and_generates(demo_run, tmp_path):
    student = tmp_path / "student"
    distill(demo_run, student)
    held_out = read_losses(student, "eval_loss")
    assert list(held_out) == [0, 3, 6, 9, 12] and held_out[12] < held_out[0]
    assert list(read_losses(student, "loss")) == [3, 6, 9, 12]
    assert Checkpoint.open(student).config == Checkpoint.open("demo").config
    assert not list(student.glob("checkpoint-*"))
    flags = ["--data=demo:test", "--limit=8", "--gen-length=128", "--workers=1", "--json"]
    result = d3gen("generate", "--model", student, "--out", tmp_path / "run", *flags)
    assert json.loads(result.stdout)["kept"] > 0


@pytest.fixture(scope="module")
def lora_student(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("student")
    distill(run, out, micro_batch_size=2, gradient_checkpointing=True, **LORA)
    return out


def test_two_lora_ranks_killed_and_resumed_match_an_uninterrupted_process(run, lora_student, tmp_path):
    with launch_two_ranks(run, tmp_path, **LORA) as launcher:
        wait_for_checkpoint(tmp_path, lambda: launcher.poll() is None)
        processes = [*psutil.Process(launcher.pid).children(), psutil.Process(launcher.pid)]
        for process in processes:
            process.kill()
    assert len(processes) == 3 and not (tmp_path / "config.json").exists()
    assert all(".lora_" in name for name in load_weights(next(tmp_path.glob("checkpoint-*/whole")).parent))
    incomplete = tmp_path / "checkpoint-11"  # as a kill while saving leaves one
    incomplete.mkdir()
    (incomplete / "optimizer.pt").write_bytes(b"PK")

    resumed = launch_two_ranks(run, tmp_path, **LORA)
    output = resumed.communicate(timeout=600)[0]
    assert resumed.returncode == 0 and "resuming from" in output and "update 3 of" not in output
    assert_same_student(tmp_path, lora_student)


def test_lora_student_is_the_teacher_plus_its_adapter(run, lora_student):
    teacher, merged = load_weights(Path(read_manifest(run).settings["model"])), load_weights(lora_student)
    adapter = load_file(lora_student / "adapter" / "adapter_model.safetensors")
    assert merged.keys() == teacher.keys()
    for name, expected in teacher.items():
        prefix = "base_model.model." + name.removesuffix(".weight")
        if re.search("_proj|query_key_value|dense", name):
            expected = expected + 2 * adapter[f"{prefix}.lora_B.weight"] @ adapter[f"{prefix}.lora_A.weight"]
        torch.testing.assert_close(merged[name], expected.to(merged[name].dtype))
    assert any(tensor.any() for name, tensor in adapter.items() if ".experts." in name and "lora_B" in name)


@torch.no_grad()
def test_lora_student_has_the_same_logits_in_transformers(lora_student):
    network = load_network(Checkpoint.open(lora_student), "cpu", torch.float32)
    token_ids = torch.arange(24)
    expected = load_glm4_moe(lora_student).float()(token_ids[None], create_additive_mask(0, 24, 8)).logits[0]
    torch.testing.assert_close(compute_block_logits(network, token_ids, 8), expected, atol=1e-3, rtol=0)


def test_peft_loads_the_adapter_onto_unfused_projections(tied_run, tmp_path):
    distill(tied_run, tmp_path, **LORA | {"max_steps": 3})
    teacher = Checkpoint.open(read_manifest(tied_run).settings["model"])
    fields = {key: value for key, value in teacher.config.items() if key not in ("model_type", "auto_map")}
    base = Qwen3ForCausalLM.from_pretrained(
        teacher.directory, config=Qwen3Config(**fields), dtype=torch.float32
    )
    state = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict()
    expected = load_weights(tmp_path)
    torch.testing.assert_close({name: state[name].bfloat16() for name in expected}, expected)
    name = "model.layers.0.self_attn.v_proj.weight"
    assert not torch.allclose(expected[name], load_weights(teacher.directory)[name], atol=1e-4)


def test_fsdp_ranks_killed_and_resumed_match_it_with_a_tied_head(tied_run, tmp_path):
    unsharded, sharded = tmp_path / "unsharded", tmp_path / "sharded"
    distill(tied_run, unsharded, micro_batch_size=1, gradient_checkpointing=True)
    settings = DistillSettings(**SHORT, micro_batch_size=1, fsdp=True)
    with fork_two_ranks(tied_run, sharded, settings) as ranks:
        wait_for_checkpoint(sharded, lambda: ranks.wait(0) is None)
        ranks.close(signal.SIGKILL)
    assert (
        any(sharded.glob("checkpoint-*/optimizer_0/__1_0.distcp")) and not (sharded / "config.json").exists()
    )
    with fork_two_ranks(tied_run, sharded, settings) as ranks:
        assert not ranks.wait(300).is_failed()
    assert_same_student(sharded, unsharded)


@pytest.mark.parametrize("ranks", [1, 2])
def test_large_teachers_config_trains_at_small_size(run, student, tmp_path, ranks):
    out, small = tmp_path / "student", SHORT | {"schedule": "linear", "micro_batch_size": 2, "device": "cpu"}
    settings = load_settings(LARGE_CONFIG, small, DistillSettings)
    if ranks == 1:
        distill_module.distill([run], out, settings)
    else:
        with fork_two_ranks(run, out, settings) as launched:
            assert not launched.wait(300).is_failed()
    teacher = load_weights(Path(read_manifest(run).settings["model"]))
    deltas = [
        torch.cat([(trained[name].float() - teacher[name].bfloat16()).flatten() for name in teacher])
        for trained in (load_weights(out), load_weights(student))
    ]
    assert 0.7 < torch.cosine_similarity(*deltas, dim=0) < 0.999  # as in fp32, but for bf16's rounding
    assert read_losses(out, "loss") == pytest.approx(read_losses(student, "loss"), rel=0.1)


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_student_has_all_teacher_modules_and_the_umask_mode(run, tmp_path, monkeypatch, is_on_hub):
    teacher = shutil.copytree(read_manifest(run).settings["model"], tmp_path / "teacher")
    modules = {
        "modeling_vendor.py": "from .fused_loss import VALUE\n\nclass Model:\n    value = VALUE\n",
        "fused_loss.py": "VALUE = 7\n",
        "convert.py": "raise RuntimeError('copied modules must not run')\n",
    }
    for name, source in modules.items():
        (teacher / name).write_text(source)
        (teacher / name).chmod(0o400)
    student = tmp_path / "student"
    with serve_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.push("vendor/teacher", {path.name: path.read_bytes() for path in teacher.iterdir()})
        distill(run, student, model="vendor/teacher" if is_on_hub else str(teacher), max_steps=1)
    assert {path.name: path.read_text() for path in student.glob("*.py")} == modules
    assert get_relative_import_files(student / "modeling_vendor.py") == [str(student / "fused_loss.py")]
    (tmp_path / "new").touch()
    assert {path.stat().st_mode for path in student.glob("[!.]*")} == {(tmp_path / "new").stat().st_mode}


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_a_0_1_0_checkpoint_resumes_with_its_optimizer_state(layout, tmp_path):
    """The archive has checkpoints after 3 of 6 updates, and the student that 0.1.0 finished with."""
    shutil.unpack_archive(Path(__file__).with_name("checkpoints-0.1.0.tar.xz"), tmp_path)
    student = tmp_path / layout
    stored = json.loads((student / "distill.json").read_text())["settings"]
    settings = DistillSettings(**stored | {"model": str(tmp_path / "teacher")})
    if layout == "single":
        distill_module.distill([tmp_path / "run"], student, settings)
    else:
        with fork_two_ranks(tmp_path / "run", student, settings) as ranks:
            assert not ranks.wait(300).is_failed()
    assert_same_student(student, tmp_path / "final")


@pytest.mark.parametrize(("recompute_above", "num_calls"), [(0, 2), (10_000, 1)])
def test_only_large_micro_batches_are_recomputed(run, tmp_path, recompute_above, num_calls):
    calls = []

    def count_call(module, inputs):
        if isinstance(module, DecoderLayer) and module.layer_index == 0 and module.training:
            calls.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count_call):
        distill(run, tmp_path, max_steps=1, gradient_checkpointing=True, recompute_above=recompute_above)
    assert len(calls) == num_calls


def test_finished_student_is_not_modified(run, student, capsys):
    before = (student / "model.safetensors").stat().st_mtime_ns
    distill(run, student)
    assert "already trained" in capsys.readouterr().out
    assert (student / "model.safetensors").stat().st_mtime_ns == before


def test_other_settings_do_not_overwrite_a_student(run, student):
    with pytest.raises(InputError, match="masks was 'trajectory' and is now 'random'"):
        distill(run, student, masks="random")


def test_unrelated_directory_is_never_written_to(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", run):
        with pytest.raises(InputError, match="not made by d3gen distill"):
            distill(run, out)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_directory_in_use_is_rejected(run, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another d3gen distill"):
        distill(run, tmp_path)


def test_another_model_than_the_teacher_is_rejected(run, student, tmp_path):
    with pytest.raises(InputError, match="not the model that made this run"):
        distill(run, tmp_path, model=str(student))


def test_run_with_nothing_correct_is_rejected(tmp_path):
    with pytest.raises(InputError, match="for 0 problems"):
        distill(write_run(tmp_path / "run", [create_attempt(0, "wrong")]), tmp_path / "out")


def test_large_teacher_is_rejected_without_a_config_before_its_weights_are_read(run, tmp_path):
    config = Checkpoint.open("demo").config | {"hidden_size": 2048, "vocab_size": 157184}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="distill-llada2-mini-lora"):
        distill_module.distill([run], tmp_path / "out", DistillSettings(model=str(tmp_path)))
    assert not (tmp_path / "out").exists()


def test_run_that_diverges_stops_and_leaves_no_student(run, tmp_path):
    with pytest.raises(Stopped, match="lower learning_rate"):
        distill(run, tmp_path, learning_rate=1e30)
    assert not (tmp_path / "config.json").exists()


def test_shipped_config_shards_and_fills_eight_ranks():
    settings = load_settings(LARGE_CONFIG, {}, DistillSettings)
    assert settings.fsdp and settings.bf16 and settings.gradient_checkpointing
    assert settings.batch_size % (8 * settings.micro_batch_size) == 0


def test_command_names_the_nearest_setting(run, tmp_path):
    (tmp_path / "c.yaml").write_text("learning_rat: 1e-5\n")
    result = d3gen("distill", run, "--out", tmp_path / "out", "--config", tmp_path / "c.yaml", status=2)
    assert "'learning_rate'" in result.stderr


@pytest.mark.parametrize(
    ("preset", "family"), [("llada2-mini-lora", "llada2"), ("sdar-8b", "sdar"), ("llada-8b", "llada")]
)
def test_each_lora_preset_trains_with_a_bf16_base_at_small_size(preset, family, run_factory, tmp_path):
    decoding = {"block_length": 4, "gen_length": 8, "mask_id": 250, "eos_ids": [251]}
    run = run_factory(tmp_path, GOLDEN / family, [[1, 2, 3], [4, 5], [6]], **decoding)
    small = {"max_steps": 2, "batch_size": 2, "device": "cpu", "bf16": True}
    settings = load_settings(ROOT / "configs" / f"distill-{preset}.yaml", small, DistillSettings)
    distill_module.distill([run], tmp_path / "student", settings)
    adapter = load_file(tmp_path / "student" / "adapter" / "adapter_model.safetensors")
    assert all(tensor.dtype == torch.float32 and tensor.any() for tensor in adapter.values())
    assert not any(".experts." in name for name in adapter)
    assert (
        Checkpoint.open(tmp_path / "student").tensors.keys()
        == Checkpoint.open(GOLDEN / family).tensors.keys()
    )
