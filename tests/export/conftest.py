import random

import msgspec
import pytest
from run_directories import create_attempt, create_manifest, write_run
from support import ROOT

from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.run.storage.manifest import Identity


@pytest.fixture(scope="session")
def prompt_tokenizer():
    return PromptTokenizer(ROOT / "d3gen" / "demo" / "teacher")


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def create_answer(prompt_tokenizer):
    """An attempt in the demo teacher's tokens, unmasked three at a step in a random order."""

    def create_answer(idx, reason="correct", question=None, **fields):
        rng = random.Random(idx)
        question, text = question or f"What is {idx} + 1?", f"{'It is so. ' * idx}π ≠ \\boxed{{{idx + 1}}}"
        ids = fields.pop("output_ids", None) or prompt_tokenizer.tokenize([text + "<|role_end|>"])[0]
        steps = [rank // 3 for rank in rng.sample(range(len(ids)), len(ids))]
        decoded = {"output_ids": ids, "step_map": steps, "confidence": [rng.random() for _ in ids]}
        texts = {
            "question": question,
            "prompt_ids": prompt_tokenizer.encode([question])[0],
            "generated_text": text,
        }
        return create_attempt(idx, reason, **decoded | texts | fields)

    return create_answer


@pytest.fixture
def create_run(tmp_path, prompt_tokenizer):
    def create_run(attempts, rows=None, **settings):
        rows = rows or 1 + max(item.idx for item in attempts)
        settings = {"mask_id": prompt_tokenizer.hf_tokenizer.mask_token_id} | settings
        directory = write_run(tmp_path / "run", attempts, rows)
        identity = Identity("model", prompt_tokenizer.compute_digest(), "data")
        msgspec.structs.replace(create_manifest(rows, **settings), identity=identity).write(directory)
        return directory

    return create_run
