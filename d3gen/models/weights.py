"""Creates a `Transformer` from a checkpoint or at random, and saves one in the vendor's layout."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from d3gen.kernels import Quantization
from d3gen.models.checkpoint import INDEX, Checkpoint
from d3gen.models.config import ModelConfig
from d3gen.models.inference import quantize_weights
from d3gen.models.registry import Architecture
from d3gen.models.transformer import Transformer
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.utils.atomic_io import write_json

type Device = torch.device | str


def create_empty_network(
    config: ModelConfig,
    device: Device,
    dtype: torch.dtype,
    initialize: Callable[[dict[str, Tensor]], None] = lambda state: None,
    quantization: Quantization | None = None,
) -> Transformer:
    """Allocates one layer at a time, and passes its part of the state dict to `initialize`.

    It is quantized before the next is allocated, so the device never holds the whole unquantized model.
    """
    with torch.device("meta"):
        network = Transformer(config)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype)
    names = ["embed_tokens", "norm", "lm_head", *(f"layers.{index}" for index in range(config.num_layers))]
    for name in names:
        module = network.get_submodule(name)
        if name == "lm_head" and config.tie_word_embeddings:
            network.tie_weights()
        else:
            module.to_empty(device=device)
            for router_bias in module.buffers():
                router_bias.zero_()  # a softmax router's checkpoint has none
            initialize(module.state_dict(prefix=f"{name}."))
        if quantization:
            quantize_weights(module)
    return network


def load_network(
    checkpoint: Checkpoint, device: Device, dtype: torch.dtype, quantization: Quantization | None = None
) -> Transformer:
    """Copies each tensor from the memory-mapped file directly into its parameter on `device`."""
    mappings = get_weight_mappings(checkpoint)
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        paths = {tensor.file for tensor in checkpoint.tensors.values()}
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}

        def load_state(state: dict[str, Tensor]) -> None:
            def load_tensor(name: str) -> None:
                tensor = files[checkpoint.tensors[name].file].get_tensor(name)
                state[mappings[name].parameter][mappings[name].selection].copy_(tensor)

            list(pool.map(load_tensor, [name for name in mappings if mappings[name].parameter in state]))

        return create_empty_network(checkpoint.model_config, device, dtype, load_state, quantization)


def create_random_network(
    config: ModelConfig,
    device: Device,
    dtype: torch.dtype,
    seed: int = 0,
    quantization: Quantization | None = None,
) -> Transformer:
    """transformers' initialization: matrices from N(0, 0.02^2), norms at 1, biases at 0."""
    generator = torch.Generator(device).manual_seed(seed)

    def randomize_state(state: dict[str, Tensor]) -> None:
        for name, tensor in state.items():
            if tensor.ndim == 1:
                tensor.fill_(0 if name.endswith("bias") else 1)
            else:
                tensor.normal_(std=0.02, generator=generator)

    return create_empty_network(config, device, dtype, randomize_state, quantization)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors writes mode 0600. This keeps the mode of any new file, so that other users can load it."""
    path.unlink(missing_ok=True)
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def save_weights(
    state: Mapping[str, Tensor],
    architecture: Architecture,
    directory: Path,
    dtype: torch.dtype = torch.bfloat16,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Write a `Transformer.state_dict()` and its config.json. The tokenizer is the caller's to add."""
    directory.mkdir(parents=True, exist_ok=True)
    mappings = get_weight_mappings(architecture)
    planned = {
        name: torch.empty(
            mapping.shape,
            dtype=torch.float32 if mapping.parameter.endswith("router_bias") else dtype,
            device="meta",
        )
        for name, mapping in mappings.items()
    }
    split = split_torch_state_dict_into_shards(planned, max_shard_size=shard_bytes)
    for file, names in split.filename_to_tensors.items():
        shard = {}
        for name in names:
            mapping = mappings[name]
            shard[name] = state[mapping.parameter][mapping.selection].to(
                "cpu", planned[name].dtype, copy=True
            )
        save_tensors(shard, directory / file)
    if split.is_sharded:
        write_json(directory / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    dtype_fields = [field for field in ("dtype", "torch_dtype") if field in architecture.config]
    dtype_values = dict.fromkeys(dtype_fields, str(dtype).removeprefix("torch."))
    config = {**architecture.config, **dtype_values}
    if Architecture.from_config(config).block_length != architecture.block_length:
        config["block_size"] = architecture.block_length  # the new directory's name does not say it
    write_json(directory / "config.json", config)
