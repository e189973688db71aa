import msgspec
import pytest
import torch
from run_directories import create_attempt, create_manifest, write_part
from support import GOLDEN

import d3gen
from d3gen.demo.problems import generate_problems
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.locate import DEMO_TEACHER
from d3gen.models.registry import Architecture
from d3gen.models.weights import create_random_network, save_weights
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.run.storage.manifest import Identity

PROMPTS = [list(range(row, row + 3 + row % 11)) for row in range(24)]
SETTINGS = {"gen_length": 18, "mask_id": 379, "eos_ids": [376]}


def create_run(directory, teacher, prompts, **settings):
    """Real trajectories, all counted as correct."""
    trajectories = d3gen.Engine.load(teacher, "cpu").generate(prompts, d3gen.Decoding(**settings))
    tokenizer_digest = PromptTokenizer(DEMO_TEACHER).compute_digest() if teacher == "demo" else "tokenizer"
    identity = Identity(Checkpoint.open(teacher).compute_digest(), tokenizer_digest, "data")
    run_manifest = create_manifest(len(prompts), model=str(teacher), **settings)
    family = Checkpoint.open(teacher).family.name
    msgspec.structs.replace(run_manifest, identity=identity, family=family).write(directory)
    attempts = [
        create_attempt(
            row, prompt_ids=prompt, gen_length=settings["gen_length"], **msgspec.structs.asdict(trajectory)
        )
        for row, (prompt, trajectory) in enumerate(zip(prompts, trajectories, strict=True))
    ]
    write_part(directory, "0001-0-000.jsonl", attempts)
    return directory


@pytest.fixture
def run_factory():
    return create_run


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Of the golden LLaDA2, which is random, and the quickest to train."""
    return create_run(tmp_path_factory.mktemp("run"), GOLDEN / "llada2", PROMPTS, block_length=8, **SETTINGS)


@pytest.fixture
def tied_run(tmp_path_factory):
    """Of a random SDAR whose head is its embedding."""
    teacher = tmp_path_factory.mktemp("teacher")
    tied = Architecture.from_config(
        {**Checkpoint.open(GOLDEN / "sdar").config, "tie_word_embeddings": True, "vocab_size": 384}
    )
    save_weights(create_random_network(tied.model_config, "cpu", torch.float32).state_dict(), tied, teacher)
    return create_run(tmp_path_factory.mktemp("run"), teacher, PROMPTS, block_length=4, **SETTINGS)


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    prompt_tokenizer = PromptTokenizer(DEMO_TEACHER)
    prompts = prompt_tokenizer.encode([question for question, _ in generate_problems("test")[:40]])
    [mask_id], eos_ids = prompt_tokenizer.tokenize(["<|mask|>", "<|role_end|>"])
    settings = {"block_length": 32, "gen_length": 128, "mask_id": mask_id, "eos_ids": eos_ids}
    return create_run(tmp_path_factory.mktemp("run"), "demo", prompts, **settings)
