"""The public ways to decode a LLaDA2 model, each returning the output ids of a list of requests."""

from types import SimpleNamespace

import torch
from reference_model import create_additive_mask
from transformers import DynamicCache


class BlockCausal(torch.nn.Module):
    """What LLaDA2Pipeline expects of a model: it ignores the padding mask and applies the block mask."""

    def __init__(self, model, block_length):
        super().__init__()
        self.model, self.block_length = model, block_length
        self.config, self.device, self.dtype = model.config, model.device, model.dtype

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        mask = create_additive_mask(0, input_ids.shape[1], self.block_length).to(self.device, self.dtype)
        # The pipeline reads the last block's logits alone, so the head is spared the rest.
        output = self.model(
            input_ids,
            attention_mask=mask,
            position_ids=position_ids,
            use_cache=False,
            logits_to_keep=self.block_length,
        )
        return SimpleNamespace(logits=output.logits)


def run_diffusers_pipeline(model, requests, decoding):
    from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

    pipeline = LLaDA2Pipeline(BlockCausal(model, decoding.block_length), BlockRefinementScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return [
        pipeline(
            input_ids=torch.tensor([request.prompt_ids], device=model.device),
            gen_length=request.gen_length,
            block_length=decoding.block_length,
            num_inference_steps=decoding.steps,
            threshold=decoding.threshold,
            editing_threshold=None,
            temperature=0.0,
            eos_early_stop=False,
            mask_token_id=decoding.mask_id,
            output_type="seq",
        )
        .sequences[0, : request.gen_length]
        .tolist()
        for request in requests
    ]


def decode_in_fixed_batches(model, requests, decoding, batch_size):
    """transformers' model with a KV cache. Prompts of like length are batched together, to pad less."""
    ordered, outputs = sorted(requests, key=lambda request: len(request.prompt_ids)), {}
    for first in range(0, len(ordered), batch_size):
        batch = ordered[first : first + batch_size]
        outputs.update(zip((request.key for request in batch), _decode(model, batch, decoding), strict=True))
    return [outputs[request.key] for request in requests]


@torch.inference_mode()
def _decode(model, batch, decoding):
    """Prompts are padded on the left by whole blocks, so that all open the same block together."""
    length, mask_id, device = decoding.block_length, decoding.mask_id, model.device
    first = max(len(request.prompt_ids) // length for request in batch) * length
    pads = [first - len(request.prompt_ids) // length * length for request in batch]
    begins = [pad + len(request.prompt_ids) for pad, request in zip(pads, batch, strict=True)]
    ends = [begin + request.gen_length for begin, request in zip(begins, batch, strict=True)]
    total = -(-max(ends) // length) * length
    ids = torch.full((len(batch), total), mask_id, device=device)
    for row, request in enumerate(batch):
        ids[row, pads[row] : begins[row]] = torch.tensor(request.prompt_ids)
    positions = torch.arange(total, device=device) - torch.tensor(pads, device=device)[:, None]
    padding = torch.where(positions < 0, -1e9, 0.0)[:, None, None]
    cache = DynamicCache()

    def forward(start, end):
        mask = (create_additive_mask(start, end, length).to(device) + padding[..., :end]).to(model.dtype)
        # By position: transformers has renamed the cache's keyword, and ignores one that it does not know.
        return model.model(ids[:, start:end], mask, positions[:, start:end].clamp(min=0), cache)[0]

    if first:
        forward(0, first)
    for start in range(first, total, length):
        block = ids[:, start : start + length]
        for step in range(decoding.steps):
            masked = block == mask_id
            if not masked.any():
                break
            logits = model.lm_head(forward(start, start + length)).float()
            cache.crop(-length)
            probabilities = logits.softmax(-1)
            probabilities[..., mask_id] = 0
            confidence, candidate = probabilities.max(-1)
            num_transfer = length // decoding.steps + (step < length % decoding.steps)
            best = torch.zeros_like(masked).scatter(
                1, confidence.where(masked, -1).topk(num_transfer).indices, True
            )
            block[:] = candidate.where(masked & (best | (confidence > decoding.threshold)), block)
        if start + length < total:
            forward(start, start + length)
    return [ids[row, begin:end].tolist() for row, (begin, end) in enumerate(zip(begins, ends, strict=True))]
