import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import d3gen
from d3gen.demo.problems import generate_problems
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.locate import DEMO_TEACHER
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.training.pretrain_demo import train_teacher


@pytest.fixture(scope="module")
def prompt_tokenizer():
    return PromptTokenizer(DEMO_TEACHER)


def test_teacher_is_small_llada2_checkpoint():
    teacher = Checkpoint.open("demo")
    assert teacher.family.name == "LLaDA2" and "auto_map" in teacher.config
    assert sum(path.stat().st_size for path in DEMO_TEACHER.iterdir()) < 5_000_000


def test_prompt_has_llada2_format(prompt_tokenizer):
    assert prompt_tokenizer.render("Q?") == (
        "<role>SYSTEM</role>detailed thinking off<|role_end|><role>HUMAN</role>Q? Please reason step by "
        r"step, and put your final answer within \boxed{}.<|role_end|><role>ASSISTANT</role>"
    )


@settings(max_examples=50, derandomize=True, deadline=None)
@given(text=st.text())
def test_tokenizer_round_trips_any_text(prompt_tokenizer, text):
    assert prompt_tokenizer.decode(prompt_tokenizer.tokenize([text])[0], special=True) == text


def test_digits_are_single_tokens(prompt_tokenizer):
    pieces = [prompt_tokenizer.decode([token]) for token in range(len(prompt_tokenizer.hf_tokenizer))]
    assert [piece for piece in pieces if set(piece) & set("0123456789")] == list("0123456789")


def test_teacher_accuracy_and_tokens_per_forward(prompt_tokenizer):
    questions, ground_truths = zip(*generate_problems("test")[:100], strict=True)
    [mask_id], eos_ids = prompt_tokenizer.tokenize(["<|mask|>", "<|role_end|><|endoftext|>"])
    decoding = d3gen.Decoding(mask_id=mask_id, eos_ids=eos_ids, gen_length=128)
    trajectories = d3gen.Engine.load("demo", "cpu").generate(prompt_tokenizer.encode(questions), decoding)
    texts = [prompt_tokenizer.decode(trajectory.output_ids) for trajectory in trajectories]
    assert (
        60 <= sum(d3gen.check_answer(*pair).correct for pair in zip(texts, ground_truths, strict=True)) <= 95
    )
    tokens, steps = np.sum([(len(item.output_ids), item.steps) for item in trajectories], axis=0)
    assert 1.5 < tokens / steps < 8


def test_pretraining_reproduces_tokenizer_and_config(tmp_path):
    train_teacher(tmp_path, steps=3)
    assert Checkpoint.open(tmp_path).config == Checkpoint.open("demo").config
    assert PromptTokenizer(tmp_path).compute_digest() == PromptTokenizer(DEMO_TEACHER).compute_digest()
