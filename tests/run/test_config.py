import re
from importlib.metadata import version

import pytest
import typer
from support import ROOT, d3gen

from d3gen.cli import build_app
from d3gen.config import Settings, format_flag, load_settings
from d3gen.errors import InputError

BASE = {"model": "demo", "data": "demo"}
PRESETS = sorted(path for path in ROOT.glob("configs/*.yaml") if not path.name.startswith("distill"))


def load_yaml(tmp_path, text, **flags):
    path = tmp_path / "config.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(path, flags)


def test_flags_override_config_file(tmp_path):
    text = "model: m\ndata: d\ngen-length: 64\ntemperatures: [0, 0.5]\nseed: 3\nskip_bad_rows: yes\n"
    settings = load_yaml(tmp_path, text, temperatures="0.2, 0.7", seed=None, retry_on="")
    assert (settings.gen_length, settings.seed, settings.skip_bad_rows) == (64, 3, True)
    assert (settings.temperatures, settings.retry_on) == ((0.2, 0.7), ())


def test_yaml_values_are_parsed_as_field_type(tmp_path):
    text = (
        "\ufeffmodel: 2024-01-01\r\ndata: d\r\nsubset: 1.10\r\nsplit: no\r\nseed: 010\r\nthreshold: 9e-1\r\n"
    )
    settings = load_yaml(tmp_path, text)
    assert (settings.model, settings.subset, settings.split) == ("2024-01-01", "1.10", "no")
    assert (settings.seed, settings.threshold) == (10, 0.9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: m\ndata: d", "unknown setting 'modle'; the nearest known one is 'model'"),
        ("data: d", "model is not set: give --model"),
        ("seed: 1\nseed: 2", "seed is set twice.*line 2"),
        ("- a\n- b", "key: value"),
        pytest.param("- a\n" * 300_000, "too large for a config", id="large"),
        ("model: [", "not valid YAML"),
        (b"model: \xff\xfa", "not valid YAML"),
        ("model: !!python/name:os.getcwd ''", "not valid YAML"),
    ],
)
def test_invalid_config_file_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_yaml(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit", "0"), ("gen_length", "1.5"), ("threshold", "nan"), ("threshold", "95"),
        ("temperatures", ""), ("temperatures", "0,-1"), ("temperatures", "inf"), ("shard", "2/2"),
        ("shard", "half"), ("out", ""), ("retry_on", "correct"), ("dtype", "int8"), ("tensor_parallel", "2"),
        ("gen_length", "3000000000"), ("steps", "3000000000"), ("max_post_steps", "9" * 20),
        ("num_to_transfer", "9" * 20), ("temperatures", "1e39"), ("sample_temperature", "0"),
        ("out", "run\udcff"), ("instruction", "\udcff"),
    ],
)  # fmt: skip
def test_invalid_value_is_rejected_by_name(name, value):
    with pytest.raises(InputError, match=name):
        load_settings(None, BASE | {name: value})


@pytest.mark.parametrize("path", PRESETS, ids=lambda path: path.stem)
def test_presets_load_and_only_llada21_edits(path):
    settings = load_settings(path, {})
    assert (settings.editing_threshold is not None) == ("LLaDA2.1" in settings.model)


def test_every_setting_is_a_flag_and_in_the_manual():
    help_text = d3gen("generate", "--help", env={"COLUMNS": "300"}).stdout
    manual = (ROOT / "docs" / "settings.md").read_text()
    for name in Settings.model_fields:
        assert format_flag(name) in help_text
        assert f"`{name}`" in manual
    assert re.search(
        r"(?s)─ Decoding ─.*--gen-length +INTEGER.*─ Engine and workers ─.*native\|sglang", help_text
    )


def test_version_option_prints_package_version():
    assert d3gen("--version").stdout == f"d3gen {version('d3gen')}\n"


def test_repeated_single_value_option_is_rejected_by_every_command():
    group = typer.main.get_command(build_app())
    options = [
        (name, option.opts)
        for name, command in group.commands.items()
        for option in command.params
        if option.param_type_name == "option" and not (option.multiple or option.is_flag)
    ]
    assert ("merge", ["--out", "--to"]) in options
    for name, flags in options:
        with pytest.raises(InputError, match=f"{flags[0]} .*given 2 times"):
            group.main([name, flags[0], "1", f"{flags[-1]}=2"], standalone_mode=False)
