"""Batched diffusion decoding. The engine knows token ids, not math problems, files or ranks."""

from pathlib import Path
from typing import Any

from d3gen.engine.interface import EngineProtocol
from d3gen.records import Decoding


def create_engine(
    name: str,
    model: str | Path,
    decoding: Decoding,
    *,
    device: str | None = None,
    tensor_parallel: int = 1,
    local_rank: int = 0,
    local_world_size: int = 1,
    **options: Any,
) -> EngineProtocol:
    """Load the native or sglang engine on `local_rank`'s devices. `options` go to the engine's `load`."""
    if name == "sglang":
        from d3gen.engine.sglang.engine import SglangEngine

        return SglangEngine.load(
            model, decoding, device, tensor_parallel=tensor_parallel, local_rank=local_rank, **options
        )
    from d3gen.engine.engine import Engine
    from d3gen.utils.devices import choose_device

    devices = [choose_device(device, rank) for rank in range(local_world_size)]
    return Engine.load(
        model, devices[local_rank], memory_share=1 / devices.count(devices[local_rank]), **options
    )
