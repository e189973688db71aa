"""Directories that `datasets` wrote, and directories laid out as repositories on the hub are."""

import datasets
import pytest

from d3gen.errors import InputError
from d3gen.problems.loader import load_problems
from d3gen.problems.source import Source

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files:
  - {split: test, path: socratic/test-*}
---
"""


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def create_dataset(*answers):
    return datasets.Dataset.from_dict({"question": ["Q"] * len(answers), "answer": list(answers)})


def read_ground_truths(data, **options):
    return [problem.ground_truth for problem in load_problems(Source(data=str(data), **options)).problems]


def test_save_to_disk(tmp_path):
    create_dataset("007", "1.50").save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=create_dataset("1"), test=create_dataset("2")).save_to_disk(tmp_path / "two")
    assert read_ground_truths(tmp_path / "one") == ["007", "1.50"]
    assert read_ground_truths(tmp_path / "two") == ["1"]
    assert read_ground_truths(tmp_path / "two", split="test") == ["2"]
    with pytest.raises(InputError, match="no split 'dev'; choose one of train, test"):
        read_ground_truths(tmp_path / "two", split="dev")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_subsets_splits_and_shards_with_answers_as_typed(tmp_path, suffix):
    repository = tmp_path / "repository"
    shards = {
        "main/train-0": ["007", "1.50"],
        "main/train-1": ["NA"],
        "main/test-0": ["2"],
        "socratic/test-0": ["3"],
    }
    for name, answers in shards.items():
        path = repository / f"{name}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        getattr(create_dataset(*answers), "to_" + suffix.removesuffix("l"))(path)
    (repository / "README.md").write_text(CARD)
    assert read_ground_truths(repository, subset="main") == ["007", "1.50", "NA"]
    assert read_ground_truths(repository, subset="main", split="test") == ["2"]
    assert read_ground_truths(repository, subset="socratic") == ["3"]
    assert read_ground_truths(repository) == ["007", "1.50", "NA"]
    (repository / "README.md").write_text(CARD.replace("config_name: main", "config_name: algebra"))
    with pytest.raises(InputError, match=r"algebra.*socratic"):
        read_ground_truths(repository)


def test_file_outside_all_splits_raises(tmp_path):
    create_dataset("1").to_json(tmp_path / "files" / "algebra.jsonl")
    create_dataset("2").to_json(tmp_path / "files" / "geometry.jsonl")
    assert read_ground_truths(tmp_path / "files") == ["1", "2"]
    create_dataset("3").to_json(tmp_path / "files" / "gsm8k_test.jsonl")
    with pytest.raises(InputError, match=r"algebra\.jsonl would belong to no split"):
        read_ground_truths(tmp_path / "files")


def test_arrow_files_are_read_through_datasets(tmp_path):
    create_dataset("007").save_to_disk(tmp_path / "saved")
    (tmp_path / "saved" / "state.json").unlink()
    assert read_ground_truths(tmp_path / "saved") == ["007"]


def test_empty_directory_and_unreachable_hub_raise(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=r"cannot load the dataset .*empty"):
        read_ground_truths(tmp_path / "empty")
    with pytest.raises(InputError, match="taken for a hub id"):
        read_ground_truths("owner/problems")
