"""What SGLang loads into each of its processes, through the entry point in pyproject.toml."""

import os
from typing import Any

from d3gen.engine.sglang.protocol import ALGORITHM, DIRECTORY_VARIABLE


def register() -> None:
    if DIRECTORY_VARIABLE not in os.environ:
        return  # the user's own SGLang, in the same environment: leave it as it is
    from sglang.srt.dllm.algorithm import algo_name_to_cls
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from transformers import AutoConfig

    from d3gen.engine.sglang.algorithm import Algorithm, GeneratedConfig

    algo_name_to_cls[ALGORITHM] = Algorithm
    AutoConfig.register(GeneratedConfig.model_type, GeneratedConfig)
    HookRegistry.register(
        "sglang.srt.dllm.mixin.scheduler.SchedulerDllmMixin._process_dllm_batches",
        _batch_prompts_with_answers,
        HookType.REPLACE,
    )


def _batch_prompts_with_answers(scheduler: Any, adder: Any, running_batch: Any) -> Any:
    """SGLang would stall the whole batch for each block of a new request's prompt.

    Either kind of row is one block after a cached prefix, so they can share a forward.
    """
    from sglang.srt.dllm.mixin.req import DllmReqPhase as Phase
    from sglang.srt.model_executor.forward_mode import ForwardMode

    manager, add = scheduler.dllm_manager, scheduler._process_batch_by_phase
    answers, prompts = manager.get_decode_requests(), manager.get_prefill_requests()
    add(adder, answers, Phase.STAGING_DECODE, Phase.INCOMING_DECODE, running_batch)
    add(adder, prompts, Phase.STAGING_PREFILL, Phase.INCOMING_PREFILL, running_batch)
    return ForwardMode.DLLM_EXTEND
