"""Tile sizes for each GPU. Nothing is autotuned.

No GEMM config here has been timed: they follow those of `unfused`, which are tuned on an H100, and vLLM's
for the A100. `benchmarks/kernel_speed.py --sweep` prints the fastest.
"""

from typing import NamedTuple

import torch

MIN_NUM_TILES = 96  # with fewer, a GEMM leaves many SMs idle


class KernelConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int  # for attention, the largest head dim that this config suits
    num_warps: int
    num_stages: int
    use_tma: bool = False  # for the loads, where the shape allows
    store_splits: int = 0  # TMA stores per tile; 0 for ordinary stores
    programs_per_sm: int = 0  # of a persistent kernel; 0 for one program per tile
    unroll: int = 1  # of the K loop; a pipeline stage then holds that many tiles

    def clamp_to(self, n: int, k: int) -> "KernelConfig":
        """No larger than an [n, k] weight needs. An INT8 tl.dot takes no block_k under 32."""
        block_n, block_k = (max(32, next_power_of_2(size)) for size in (n, k))
        return self._replace(block_n=min(self.block_n, block_n), block_k=min(self.block_k, block_k))


class GemmTable(NamedTuple):
    dense: list[KernelConfig]  # largest first
    moe: dict[int, KernelConfig]  # by the minimum mean number of tokens per expert


class GemmConfigs(NamedTuple):
    floating: GemmTable
    int8: GemmTable

    def select_dense(self, m: int, n: int, is_int8: bool) -> KernelConfig:
        """The largest tile that is more than half full and that gives the SMs enough tiles."""
        *candidates, smallest = self[is_int8].dense
        for config in candidates:
            if m > config.block_m / 2 and -(-m // config.block_m) * -(-n // config.block_n) >= MIN_NUM_TILES:
                return config
        return smallest

    def select_moe(self, tokens_per_expert: int, is_int8: bool) -> KernelConfig:
        table = self[is_int8].moe
        return table[max(threshold for threshold in table if threshold <= tokens_per_expert)]


class GpuConfigs(NamedTuple):
    gemm: GemmConfigs
    attention: KernelConfig


# These need under 99 KiB of shared memory, so they also serve the GPUs that have no entry.
A100 = GpuConfigs(
    GemmConfigs(
        GemmTable(
            [
                KernelConfig(128, 256, 64, 8, 3),
                KernelConfig(64, 128, 64, 4, 4),
                KernelConfig(32, 32, 128, 4, 6),
            ],
            {
                0: KernelConfig(32, 128, 128, 4, 3),
                16: KernelConfig(64, 256, 64, 4, 3),
                512: KernelConfig(128, 256, 64, 8, 3),
            },
        ),
        # On Ampere, Triton 3.9 carries the next INT8 operands through the loop at one byte per register,
        # which spills the accumulator. It does not do so in a loop with two dots.
        GemmTable(
            [
                KernelConfig(128, 256, 64, 8, 3, unroll=2),
                KernelConfig(64, 128, 64, 4, 4, unroll=2),
                KernelConfig(32, 32, 128, 4, 6, unroll=2),
            ],
            {
                0: KernelConfig(32, 128, 128, 4, 3, unroll=2),
                16: KernelConfig(64, 128, 64, 4, 4, unroll=2),
                128: KernelConfig(128, 256, 64, 8, 3, unroll=2),
            },
        ),
    ),
    attention=KernelConfig(128, 32, 128, 8, 5),  # the page table lookup takes about half of the stages
)
H100 = A100._replace(
    gemm=GemmConfigs(
        GemmTable(
            [
                KernelConfig(128, 256, 64, 8, 4, use_tma=True, store_splits=2, programs_per_sm=1),
                KernelConfig(64, 128, 64, 4, 4),
                KernelConfig(32, 32, 128, 4, 6),
            ],
            {
                0: KernelConfig(32, 128, 128, 4, 3),
                16: KernelConfig(64, 128, 64, 4, 4),
                64: KernelConfig(128, 256, 64, 8, 4, use_tma=True, store_splits=2, programs_per_sm=1),
            },
        ),
        GemmTable(
            [
                KernelConfig(128, 256, 128, 8, 4, use_tma=True, store_splits=2, programs_per_sm=1),
                KernelConfig(64, 128, 128, 4, 4),
                KernelConfig(32, 32, 256, 4, 6),
            ],
            {
                0: KernelConfig(32, 128, 256, 4, 3),
                16: KernelConfig(64, 128, 128, 4, 4),
                64: KernelConfig(128, 256, 128, 8, 4, use_tma=True, store_splits=2, programs_per_sm=1),
            },
        ),
    )
)
# Exact fp32 GEMMs do not use the tensor cores, and hold their operands in registers.
FP32 = GpuConfigs(
    A100.gemm._replace(
        floating=GemmTable(
            [KernelConfig(64, 64, 32, 8, 2)],
            {0: KernelConfig(32, 64, 32, 4, 2), 16: KernelConfig(64, 64, 32, 8, 2)},
        )
    ),
    attention=KernelConfig(32, 32, 128, 8, 1),
)


def get_gpu_configs(capability_major: int, dtype: torch.dtype) -> GpuConfigs:
    if dtype == torch.float32:
        return FP32
    return H100 if capability_major == 9 else A100


def get_row_tiling(row_length: int, elements_per_warp: int) -> tuple[int, int, int]:
    """block_m, block_n and num_warps of a kernel whose programs hold whole rows."""
    block_n = next_power_of_2(row_length)
    num_warps = min(16, max(4, block_n // elements_per_warp))
    return max(1, 4 * elements_per_warp // block_n), block_n, num_warps


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def get_dot_size(size: int) -> int:
    """tl.dot takes no dimension under 16."""
    return max(16, next_power_of_2(size))
