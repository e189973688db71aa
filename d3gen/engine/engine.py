"""The native engine: a loaded model, its KV cache, and continuous batching over them."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from d3gen.engine import memory
from d3gen.engine.full_attention import CanvasModel, CanvasModelRunner
from d3gen.engine.interface import (
    FinishedRequests,
    check_batch_size,
    check_prompt,
    check_tokens,
    decode_all,
)
from d3gen.engine.kv_cache import PagedModel, PagedModelRunner
from d3gen.engine.model_runner import ForwardBatch, ModelRunner
from d3gen.engine.retry_prefix import RetryTracker
from d3gen.engine.scheduler import SchedulerOutput
from d3gen.engine.sequence_state import (
    BlockState,
    SequenceTable,
    create_failed_trajectory,
    get_max_new_tokens,
)
from d3gen.engine.unmasking import UnmaskingPolicy
from d3gen.errors import InputError
from d3gen.kernels import PAGE_SIZE, Quantization
from d3gen.kernels.backend import REFERENCE_BACKEND, BackendName, KernelBackend, select_decoding_backend
from d3gen.kernels.validation import validate_backend
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.config import ModelFamily
from d3gen.models.inference import fuse_shared_experts
from d3gen.models.transformer import Transformer
from d3gen.models.weights import load_network
from d3gen.records import Decoding, Request, Trajectory
from d3gen.utils.devices import choose_device, choose_dtype, get_free_bytes


class Engine:
    def __init__(
        self,
        network: Transformer,
        family: ModelFamily,
        kernels: KernelBackend = REFERENCE_BACKEND,
        batch_size: int | None = None,
        cache_tokens: int | None = None,
        memory_share: float = 1.0,
    ) -> None:
        check_batch_size(batch_size)
        self.model_config, self.family = network.config, family
        self.device, self.dtype = network.device, network.dtype
        if kernels.gated_linear:
            fuse_shared_experts(network)
        with torch.accelerator.device_index(self.device.index):
            self.runner: ModelRunner = (
                _create_paged_runner(network, kernels, batch_size, memory_share, cache_tokens)
                if family.attention.uses_kv_cache
                else _create_canvas_runner(network, kernels, batch_size, memory_share)
            )
        self.batch_size = self.runner.max_num_seqs
        self._generate_lock = threading.Lock()

    @classmethod
    def load(
        cls,
        model: str | Path,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        batch_size: int | None = None,
        *,
        kernels: BackendName = "auto",
        cache_tokens: int | None = None,
        memory_share: float = 1.0,
        quantization: Quantization | None = None,
        deterministic: bool = False,
    ) -> Self:
        """`model` is a directory, a hub id or "demo". Arguments left as None are chosen for the machine.

        `memory_share` is this engine's fraction of a device that several engines use. `cache_tokens` sets
        the size of the KV cache, which a model with full attention does not have.
        """
        if quantization not in (None, "int8"):
            raise InputError(f"quantization must be int8 or None, not {quantization!r}")
        device = choose_device(device)
        dtype = choose_dtype(dtype, device)
        checkpoint = Checkpoint.open(model)
        backend = select_decoding_backend(kernels, device, dtype, quantization, deterministic)
        memory.check_free_memory(checkpoint, device, dtype, memory_share, quantization)
        network = load_network(checkpoint, device, dtype, quantization)
        return cls(network, checkpoint.family, backend, batch_size, cache_tokens, memory_share)

    @property
    def gpu_uuids(self) -> list[str]:
        return [str(torch.cuda.get_device_properties(self.device).uuid)] if self.device.type == "cuda" else []

    def generate(self, prompts: Iterable[Sequence[int]], decoding: Decoding) -> list[Trajectory]:
        """One trajectory per prompt, in input order."""
        requests = (Request(prompt, decoding.temperature, (row, 0, 0)) for row, prompt in enumerate(prompts))
        with self._generate_lock:
            return decode_all(self.open(decoding), requests)

    def open(self, decoding: Decoding) -> "NativeStream":
        """A new stream, which invalidates any earlier one."""
        check_tokens(decoding, self.model_config.vocab_size)
        max_length = min(self.model_config.max_model_len, self.runner.max_num_batched_tokens)
        if decoding.block_length > max_length:
            raise InputError(f"block_length is {decoding.block_length}, and may be {max_length} at most")
        return NativeStream(self.runner, UnmaskingPolicy(decoding, self.family))

    def close(self) -> None:
        """Free the weights and the KV cache."""
        vars(self).pop("runner", None)
        torch.cuda.empty_cache()


def _create_paged_runner(
    network: Transformer,
    kernels: KernelBackend,
    batch_size: int | None,
    fraction: float,
    cache_tokens: int | None,
) -> PagedModelRunner:
    device = network.device
    if triton_on_gpu := device.type == "cuda" and kernels.uses_triton:
        validate_backend(kernels, lambda checked: memory.run_dummy_forward(network, checked))
    max_num_seqs = batch_size or memory.estimate_max_num_seqs(
        network.config, network.dtype, get_free_bytes(device, fraction), device.type
    )
    if cache_tokens is None:
        num_pages = memory.estimate_num_pages(network, kernels, max_num_seqs, fraction)
    else:
        num_pages = -(-cache_tokens // PAGE_SIZE)
    model = PagedModel(network, kernels, num_pages)
    return PagedModelRunner(
        model, max_num_seqs, memory.get_max_num_batched_tokens(max_num_seqs), triton_on_gpu
    )


def _create_canvas_runner(
    network: Transformer, kernels: KernelBackend, batch_size: int | None, fraction: float
) -> CanvasModelRunner:
    device = network.device
    if device.type == "cuda" and kernels.uses_triton:
        validate_backend(kernels, lambda checked: CanvasModel(network, checked).run_dummy_forward())
    free_bytes = get_free_bytes(device, fraction)
    limits = memory.plan_canvas_batch(network.config, network.dtype, free_bytes, device.type, batch_size)
    return CanvasModelRunner(CanvasModel(network, kernels), *limits)


class NativeStream:
    """Continuous batching: each sequence is at its own block and step, and leaves when it finishes."""

    def __init__(self, runner: ModelRunner, policy: UnmaskingPolicy) -> None:
        self.tokens_unmasked = self.denoising_steps = 0
        self._runner, self._policy, self._decoding = runner, policy, policy.decoding
        self._waiting: deque[tuple[Request, int]] = deque()  # with max_new_tokens
        self._finished: FinishedRequests = []  # without a forward
        self._attention, max_num_seqs = policy.family.attention, runner.max_num_seqs
        self._scheduler = runner.create_scheduler(policy.decoding.block_length)
        self._sequences = SequenceTable(max_num_seqs, policy.decoding)
        self._retries = RetryTracker(max_num_seqs, policy.decoding.seed)
        # Of each sequence's active block:
        self._needs_upload = np.zeros(max_num_seqs, bool)
        self._num_logits = np.zeros(max_num_seqs, np.int64)
        runner.reset(policy)

    def __len__(self) -> int:
        return len(self._waiting) + len(self._finished) + len(self._scheduler)

    @property
    def capacity(self) -> int:
        return max(0, self._runner.max_num_seqs - len(self))

    def submit(self, request: Request, high_priority: bool = False) -> None:
        config = self._runner.model_config
        gen_length = request.gen_length or self._decoding.gen_length
        self._attention.check_gen_length(gen_length, self._decoding.block_length)
        max_new_tokens = get_max_new_tokens(request, self._decoding, config.max_model_len)
        # A shorter canvas would change every token, so full attention needs all of gen_length.
        if max_new_tokens < (1 if self._attention.uses_kv_cache else gen_length):
            self._finished.append((request, create_failed_trajectory("too_long")))
            return
        if request.prefix and request.prefix.num_steps == request.prefix.trajectory.steps:
            self._finished.append((request, request.prefix.trajectory))
            return
        check_prompt(request, config.vocab_size)
        self._runner.check_capacity(request, max_new_tokens, self._decoding)
        (self._waiting.appendleft if high_priority else self._waiting.append)((request, max_new_tokens))

    def step(self) -> FinishedRequests:
        """Run one forward."""
        finished, self._finished = self._finished, []
        self._admit_requests()
        if len(self._scheduler):
            scheduled = self._scheduler.schedule()
            blocks = self._runner.execute_step(self._build_batch(scheduled), self._policy)
            finished += self._record_step(scheduled.seq_indices[: scheduled.num_active], blocks)
        return finished

    def _admit_requests(self) -> None:
        block_length = self._decoding.block_length
        while self._waiting and self._scheduler.free_seq_indices:
            request, max_new_tokens = self._waiting.popleft()
            block_start = self._attention.get_first_block_start(len(request.prompt_ids), block_length)
            seq_index = self._scheduler.add_request(block_start, len(request.prompt_ids) + max_new_tokens)
            self._sequences.add_request(seq_index, request, max_new_tokens)
            self._retries.add_request(seq_index, request)
            if request.prefix and request.prefix.num_steps:
                position = self._sequences.restore_prefix(seq_index, request.prefix)
                self._scheduler.block_start[seq_index] = position - (position - block_start) % block_length
            self._needs_upload[seq_index] = True

    def _build_batch(self, scheduled: SchedulerOutput) -> ForwardBatch:
        active = scheduled.seq_indices[: scheduled.num_active]
        new = active[self._needs_upload[active]]
        new_blocks = self._sequences.create_blocks(new, self._scheduler.block_start[new])
        self._needs_upload[new] = False
        self._num_logits[new] = self._policy.get_logits_mask(new_blocks).sum(1)
        return ForwardBatch(
            scheduled=scheduled,
            sequences=self._sequences,
            new_seq_indices=new,
            new_blocks=new_blocks,
            num_logits=int(self._num_logits[active].sum()),
            is_sampling=bool(self._sequences.temperature[active].any()),
            retry_seeds=self._retries.get_seeds(active),
        )

    def _record_step(self, seq_indices: np.ndarray, blocks: BlockState) -> FinishedRequests:
        self.denoising_steps += len(seq_indices)
        self.tokens_unmasked += blocks.count_unmasked()
        self._num_logits[seq_indices] = self._policy.get_logits_mask(blocks).sum(1)
        self._retries.record_step(seq_indices, blocks)
        advancing, finished = self._sequences.record_step(seq_indices, blocks)
        self._scheduler.advance_blocks(advancing)
        self._needs_upload[advancing] = True
        if finished:
            self._scheduler.free_requests(np.array(list(finished)))
        return [
            (self._retries.attach_prefixes(seq_index, request, trajectory), trajectory)
            for seq_index, (request, trajectory) in finished.items()
        ]
