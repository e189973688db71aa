"""An SGLang plugin for the tests."""

from sglang.srt.plugins.hook_registry import HookRegistry


def register():
    HookRegistry.register("sglang.srt.layers.moe.fused_moe_native.moe_forward_native", scale)
    HookRegistry.register("sglang.srt.dllm.mixin.scheduler.SchedulerDllmMixin._create_dllm_batch", describe)


def scale(output, layer, x, topk_output, moe_runner_config):
    """SGLang's plain mixture of experts drops the factor that its GPU kernels apply."""
    return output * (moe_runner_config.routed_scaling_factor or 1)


def describe(batch, *arguments, **options):
    prompts = sum(request.is_dllm_prefill() for request in batch.reqs)
    print(f"batch: {prompts} prompts, {len(batch.reqs) - prompts} answers", flush=True)
