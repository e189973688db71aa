"""Training the embedded teacher from scratch: `python -m d3gen.training.pretrain_demo DIRECTORY`."""

import random
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import TrainerCallback

from d3gen.demo.problems import generate_arithmetic_sample, iterate_word_problems
from d3gen.demo.tokenizer import END_OF_TEXT, MASK, ROLE_END, write_tokenizer
from d3gen.models.llada2 import LLADA2
from d3gen.models.registry import Architecture
from d3gen.models.transformer import Transformer
from d3gen.models.weights import create_random_network, save_weights
from d3gen.problems.source import DEFAULT_INSTRUCTION
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.training.objective import Objective
from d3gen.training.packing import Collator, NoisedSequence
from d3gen.training.trainer import Trainer, build_arguments

STEPS = 6000
BATCH_SIZE = 16
LEARNING_RATE = 5e-3
BLOCK_LENGTH = LLADA2.block_length

CONFIG = {
    "architectures": ["LLaDA2MoeModelLM"],
    "auto_map": {
        "AutoConfig": "configuration_llada2_moe.LLaDA2MoeConfig",
        "AutoModel": "modeling_llada2_moe.LLaDA2MoeModel",
        "AutoModelForCausalLM": "modeling_llada2_moe.LLaDA2MoeModelLM",
    },
    "model_type": "llada2_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1000,
    "rope_scaling": None,
    "max_position_embeddings": 8192,
    "first_k_dense_replace": 1,
    "intermediate_size": 192,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 64,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "moe_router_enable_expert_bias": True,
    "norm_topk_prob": True,
    "score_function": "sigmoid",
    "router_dtype": "fp32",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "use_bias": False,
    "use_qkv_bias": False,
}


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1: Newton-Schulz, with Keller Jordan's coefficients."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


class Muon(torch.optim.AdamW):
    """AdamW, but the layers' matrices step by their orthogonalized momentum, at Adam's usual size.

    torch's Muon takes no stacked experts, and computes in bf16, which is slow on many CPUs.
    """

    MOMENTUM = 0.9

    def __init__(self, network: Transformer, lr: float) -> None:
        self.momenta = {
            weight: torch.zeros_like(weight)
            for name, weight in network.layers.named_parameters()
            if weight.ndim > 1 and not name.endswith("router")
        }
        adam_parameters = [weight for weight in network.parameters() if weight not in self.momenta]
        super().__init__(adam_parameters, lr=lr, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        super().step()
        lr = self.param_groups[0]["lr"]
        for matrix, momentum in self.momenta.items():
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - self.MOMENTUM)
            update = orthogonalize(matrix.grad.lerp(momentum, self.MOMENTUM))
            matrix.mul_(1 - 0.05 * lr).sub_(update, alpha=lr * 0.2 * max(matrix.shape[-2:]) ** 0.5)


class PretrainingDataset(Dataset[NoisedSequence]):
    """Fresh solved problems and arithmetic samples, alternating."""

    def __init__(self, prompt_tokenizer: PromptTokenizer, count: int) -> None:
        self.prompt_tokenizer, self.count = prompt_tokenizer, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> NoisedSequence:
        return self._get_arithmetic_sample(index) if index % 2 else self._get_word_problem(index)

    def _get_word_problem(self, index: int) -> NoisedSequence:
        """Each block is masked at a rate of its own, and again in a second copy where the first is clean."""
        problem = next(iterate_word_problems("train", f"lesson {index}"))
        [prompt] = self.prompt_tokenizer.encode([problem.question])
        solution = problem.generate_solution(random.Random(index))
        answer, padding = self.prompt_tokenizer.tokenize([solution + ROLE_END, END_OF_TEXT])
        tokens = prompt + answer
        tokens += padding * (-len(tokens) % BLOCK_LENGTH)
        rng = np.random.default_rng(index)
        is_masked = rng.random(len(tokens)) < rng.random(len(tokens) // BLOCK_LENGTH).repeat(BLOCK_LENGTH)
        masked = np.stack([is_masked, ~is_masked])
        masked[:, : len(prompt)] = False
        return NoisedSequence(np.array(tokens), masked, scored=masked)

    def _get_arithmetic_sample(self, index: int) -> NoisedSequence:
        """One block, in which most results are masked."""
        sums, [equals] = self.prompt_tokenizer.tokenize(
            [generate_arithmetic_sample(random.Random(index)), "="]
        )
        tokens = np.array(sums[:BLOCK_LENGTH])
        results = np.convolve(tokens == equals, [False, True, True])[:BLOCK_LENGTH]
        masked = results & (np.random.default_rng(index).random((1, BLOCK_LENGTH)) < 0.85)
        return NoisedSequence(tokens, masked, scored=masked)


class SaveCallback(TrainerCallback):
    """Keeps the directory loadable, so that the teacher can be evaluated during training."""

    def __init__(self, network: Transformer, architecture: Architecture, directory: Path) -> None:
        self.network, self.architecture, self.directory = network, architecture, directory

    def on_log(self, *args: Any, **kwargs: Any) -> None:  # the end of training logs too
        save_weights(self.network.state_dict(), self.architecture, self.directory)


def train_teacher(directory: Path, steps: int = STEPS) -> None:
    rng = random.Random(0)
    sample = islice(iterate_word_problems("train", "tokenizer"), 2000)
    directory.mkdir(parents=True, exist_ok=True)
    write_tokenizer(
        directory,
        [text for s in sample for text in (s.question, s.generate_solution(rng))],
        DEFAULT_INSTRUCTION,
    )
    prompt_tokenizer = PromptTokenizer(directory, DEFAULT_INSTRUCTION)
    [mask_id], [pad_id] = prompt_tokenizer.tokenize([MASK, END_OF_TEXT])
    vocab_size = -(-len(prompt_tokenizer.hf_tokenizer) // 64) * 64  # padded, as the released models' is
    architecture = Architecture.from_config(CONFIG | {"vocab_size": vocab_size, "pad_token_id": pad_id})

    network = create_random_network(architecture.model_config, "cpu", torch.float32)
    network.embed_tokens.weight.data *= 15  # or the first updates would dominate the embeddings
    with tempfile.TemporaryDirectory() as trainer_directory:
        arguments = build_arguments(
            output_dir=trainer_directory,
            use_cpu=True,
            max_steps=steps,
            per_device_train_batch_size=BATCH_SIZE,
            warmup_steps=steps // 100,
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs={"num_decay_steps": steps * 2 // 3, "decay_type": "linear"},
            logging_steps=100,
            save_strategy="no",
        )
        Trainer(
            Objective(network),
            arguments,
            train_dataset=PretrainingDataset(prompt_tokenizer, steps * BATCH_SIZE),
            data_collator=Collator(BLOCK_LENGTH, mask_id),
            callbacks=[SaveCallback(network, architecture, directory)],
            optimizers=(Muon(network, LEARNING_RATE), None),
        ).train()


if __name__ == "__main__":
    train_teacher(Path(sys.argv[1]))
