"""d3gen's unmasking policy as an SGLang algorithm. It runs in the scheduler process of each GPU."""

import os
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch
from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.dllm.algorithm.base import DllmAlgorithm
from sglang.srt.managers.req_types import FINISH_LENGTH
from transformers import PreTrainedConfig

from d3gen.engine.sglang import protocol
from d3gen.engine.sglang.denoiser import Denoiser
from d3gen.engine.sglang.protocol import DIRECTORY_VARIABLE, FIELD, GenerateRequest
from d3gen.engine.unmasking import UnmaskingPolicy
from d3gen.kernels.backend import KernelBackend, select_backend
from d3gen.kernels.validation import NUM_SAMPLED_ROWS, validate_backend
from d3gen.models.registry import FAMILIES


class GeneratedConfig(PreTrainedConfig):
    """Replaces the config class in the checkpoint's code. `model_config` writes every field."""

    model_type = protocol.MODEL_TYPE


class Algorithm(DllmAlgorithm):
    # By request id. SGLang shows an algorithm its requests only in `validate_request`.
    _requests: ClassVar[dict[str, Any]] = {}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._config = msgspec.convert(config.algorithm_config, protocol.AlgorithmConfig)
        self._max_num_seqs = config.max_running_requests
        self._counters = protocol.open_shared_counters(Path(os.environ[DIRECTORY_VARIABLE]), "r+")
        self._denoiser: Denoiser | None = None
        self._kernels: KernelBackend | None = None

    @classmethod
    def validate_request(cls, req: Any) -> None:
        cls._requests[req.rid] = req

    def run(self, model_runner: Any, forward_batch: Any, algo_states: Any = None) -> tuple[Any, ...]:
        """One forward. SGLang runs a row's block again, with the tokens returned, until it is accepted."""
        ids, tokens = forward_batch.rids, forward_batch.input_ids.view(-1, self.block_size)
        denoiser, group = self._add_requests(ids, model_runner), get_tp_group()
        step = denoiser.begin(ids, np.array(forward_batch.extend_prefix_lens_cpu), tokens)
        output = model_runner.forward(forward_batch, pp_proxy_tensors=None)
        denoiser.apply_logits(step, output.logits_output.full_logits)
        # Each rank has its own scheduler. If one rounded differently, their batches would diverge.
        group.broadcast(step.blocks.table, src=0)
        result = denoiser.finish(step)

        if group.is_first_rank:
            self._counters += result.tokens_unmasked, len(step.seq_indices)
        for rid, response in result.finished.items():
            request = self._requests.pop(rid)
            request.to_finish = FINISH_LENGTH(request.sampling_params.max_new_tokens)
            # SGLang takes this for a list by token, and sends the entries that it has not sent yet.
            request.customized_info = {
                FIELD: [None] * request.send_token_offset + [msgspec.json.encode(response)]
            }
        accepted = (result.accepted * self.block_size).tolist()
        return output.logits_output, result.tokens.tolist(), accepted, None, output.can_run_graph

    def _add_requests(self, ids: list[str], model_runner: Any) -> Denoiser:
        """Add the new requests. The worker changes the decoding only while SGLang is idle."""
        running = self._denoiser.rid_to_index if self._denoiser else {}
        for rid in sorted(set(ids).difference(running)):  # in the same order on every rank
            payload = self._requests[rid].sampling_params.custom_params[FIELD]
            message = msgspec.json.decode(payload, type=GenerateRequest)
            if not self._denoiser or self._denoiser.policy.decoding != message.decoding:
                self._kernels = self._kernels or self._select_validated_backend(model_runner)
                policy = UnmaskingPolicy(message.decoding, FAMILIES[self._config.model_type])
                self._denoiser = Denoiser(policy, self._kernels, self._max_num_seqs)
            self._denoiser.add_request(rid, message)
        assert self._denoiser
        return self._denoiser

    def _select_validated_backend(self, model_runner: Any) -> KernelBackend:
        device = torch.device(model_runner.device)
        kernels = select_backend(self._config.kernels, device, torch.float32)
        logits = 4 * torch.randn(NUM_SAMPLED_ROWS, model_runner.model_config.vocab_size, device=device)
        validate_backend(kernels, lambda checked: checked.sample_tokens(logits, 0, None))
        return kernels
