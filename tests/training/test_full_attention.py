"""d3LLM's original recipe, for teachers that attend over the whole canvas."""

import json
import shutil

import numpy as np
import pytest
import torch
from datasets import load_from_disk
from support import GOLDEN, read_jsonl
from typer.testing import CliRunner

from d3gen.cli import build_app
from d3gen.config import Settings
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.locate import DEMO_TEACHER
from d3gen.models.registry import Architecture
from d3gen.models.weights import create_random_network, load_network, save_weights
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.run.launch import launch_job
from d3gen.training.data import Example, TrajectoryDataset, mask_example
from d3gen.training.objective import Objective
from d3gen.training.packing import Collator, NoisedSequence
from d3gen.training.pretrain_demo import Muon

GEN_LENGTH, BLOCK_LENGTH = 16, 8
QUESTIONS = {f"{name} has {count}.": str(count) for name in ("Ann", "Tom", "Sam") for count in range(1, 5)}


def run_command(name, *arguments):
    return CliRunner().invoke(build_app((name,)), [name, *map(str, arguments)], catch_exceptions=False)


def test_one_window_is_masked_and_the_rest_of_the_canvas_has_masks_and_no_loss():
    ranks = np.array([1, 0, 3, 2, 7, 4, 5, 6])
    example = Example(np.array([1, 2, 3, *range(10, 18), 99, 99]), 3, ranks)  # 99 masks the undecoded blocks
    rng, inputs = np.random.default_rng(0), set()
    for _ in range(20):
        batch = Collator(4, 99, full_attention=True)([mask_example(example, None, 4, (0.5, 0.5), rng)])
        inputs.add(
            (tuple(batch["input_ids"].view(2, 13)[:, 3:].ravel().tolist()), tuple(batch["labels"].tolist()))
        )
    assert inputs == {
        ((10, 11, *[99] * 8, 99, 99, 12, 13, *[99] * 6), (12, 13, 10, 11)),
        ((10, 11, 12, 13, 99, 15, 16, 99, 99, 99, 10, 11, 12, 13, 14, 99, 99, 17, 99, 99), (14, 17, 15, 16)),
    }


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_training_logits_give_the_confidences_that_the_engine_recorded(family, tmp_path, run_factory):
    checkpoint = Checkpoint.open(GOLDEN / family)
    mask_id = checkpoint.model_config.vocab_size - 5
    settings = {"block_length": 4, "gen_length": 12, "mask_id": mask_id, "eos_ids": [mask_id - 1]}
    dataset = TrajectoryDataset(run_factory(tmp_path, checkpoint.directory, [[3, 1, 4, 1, 5]], **settings))
    example, [record] = dataset[0], dataset.sources[0].run.kept()
    steps = np.array([-1] * 5 + record.step_map + record.tail_step_map)
    steps = np.pad(steps, (0, 17 - len(steps)), constant_values=99)
    step_numbers = np.arange(record.steps)[:, None]  # one copy per step
    batch = dataset.create_collator()(
        [NoisedSequence(example.token_ids, steps >= step_numbers, steps == step_numbers)]
    )
    network, outputs = load_network(checkpoint, "cpu", torch.float32), []
    network.lm_head.register_forward_hook(lambda module, inputs, logits: outputs.append(logits))
    Objective(network)(**batch)
    confidence = outputs[0].softmax(-1).gather(1, batch["labels"][:, None])[:, 0]
    order = np.argsort(record.step_map + record.tail_step_map, kind="stable")
    assert confidence.tolist() == pytest.approx(
        np.take(record.confidence + record.tail_confidence, order), abs=1e-3
    )


def train_teacher(directory):
    """A LLaDA that learns to box the digit in its question."""
    shutil.copytree(DEMO_TEACHER, directory, ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    tokenizer = PromptTokenizer(directory, "")
    [mask_id], [stop_id] = tokenizer.tokenize(["<|mask|>", "<|role_end|>"])
    sizes = {"vocab_size": 576, "embedding_size": 576, "n_layers": 2, "rope_theta": 100}
    architecture = Architecture.from_config(Checkpoint.open(GOLDEN / "llada").config | sizes)
    answers = tokenizer.tokenize([f"So \\boxed{{{answer}}}" for answer in QUESTIONS.values()])
    canvases = [
        np.array(prompt + answer + [stop_id] * (GEN_LENGTH - len(answer)))
        for prompt, answer in zip(tokenizer.encode(list(QUESTIONS)), answers, strict=True)
    ]
    network = create_random_network(architecture.model_config, "cpu", torch.float32)
    network.embed_tokens.weight.data *= 15
    optimizer, rng = Muon(network, 1e-2), np.random.default_rng(0)
    for _ in range(80):
        sequences = []
        for canvas in canvases:
            masked = rng.random((1, len(canvas))) < rng.uniform(0.5, 1.2)
            masked[:, :-GEN_LENGTH] = False
            sequences.append(NoisedSequence(canvas, masked, masked))
        Objective(network)(**Collator(BLOCK_LENGTH, mask_id, full_attention=True)(sequences))[
            "loss"
        ].backward()
        optimizer.step()
        network.zero_grad()
    save_weights(network.state_dict(), architecture, directory)
    return {"mask_id": mask_id, "eos_ids": [stop_id], "gen_length": GEN_LENGTH, "block_length": BLOCK_LENGTH}


def test_trained_teacher_goes_through_generate_export_and_distill(tmp_path):
    teacher, run, student, data = (tmp_path / name for name in ("teacher", "run", "student", "data.jsonl"))
    decoding = train_teacher(teacher)
    data.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in QUESTIONS.items()))
    settings = Settings(model=str(teacher), data=str(data), out=run, instruction="", device="cpu", **decoding)
    assert launch_job(settings).kept == len(read_jsonl(run / "trajectories.jsonl")) >= 10

    run_command("export", run, "--format=d3llm", "--to", tmp_path / "export")
    row = load_from_disk(tmp_path / "export")[0]
    assert len(row["final_output"]) == len(row["prompt_ids"]) + GEN_LENGTH

    run_command("distill", run, "--out", student, "--device=cpu", "--lora-rank=4", "--max-steps=30")
    flags = [f"--{name.replace('_', '-')}={np.squeeze(value)}" for name, value in decoding.items()]
    flags += [
        "--data",
        data,
        "--instruction=",
        "--device=cpu",
        "--thresholds=0.99",
        "--allow-training-problems",
    ]
    curves = json.loads(run_command("eval", "--model", teacher, "--model", student, *flags, "--json").stdout)
    [before], [after] = (curve["points"] for curve in curves["models"])
    assert after["accuracy"] > 80 and after["tokens_per_forward"] >= before["tokens_per_forward"]
    history = json.loads((student / "trainer_state.json").read_text())["log_history"]
    first, last = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    assert last < first
