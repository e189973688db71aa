import pynvml
import pytest
import torch

from d3gen import InputError
from d3gen.bench.workload import read_shape
from d3gen.engine import memory
from d3gen.utils.devices import choose_device, choose_dtype


@pytest.fixture
def unusable_gpus(monkeypatch):
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 8,
        "nvmlSystemGetCudaDriverVersion": 12040,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("built_for", "message"),
    [(None, "without CUDA"), ("13.0", "driver supports 12.4"), ("12.8", "CUDA_VISIBLE_DEVICES")],
)
def test_unusable_gpus_raise_unless_cpu_is_requested(unusable_gpus, monkeypatch, built_for, message):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.raises(InputError, match=f"8 GPU.*{message}.*--device cpu"):
        choose_device(None)
    assert choose_device("cpu").type == "cpu"


def test_unknown_devices_and_dtypes_are_rejected():
    with pytest.raises(InputError, match="'gpu' is not cpu, cuda"):
        choose_device("gpu")
    with pytest.raises(InputError, match="'int8' is not one of"):
        choose_dtype("int8", torch.device("cpu"))


@pytest.mark.parametrize(("gpu_gib", "minimum", "maximum"), [(79, 1024, 1024), (39, 150, 300)])
def test_default_batch_for_llada2_mini_follows_gpu_memory(gpu_gib, minimum, maximum):
    mini = read_shape("llada2-mini")
    free = gpu_gib * 2**30 - memory.get_weight_bytes(mini, torch.bfloat16)
    assert minimum <= memory.estimate_max_num_seqs(mini.model_config, torch.bfloat16, free, "cuda") <= maximum


def test_weights_that_cannot_fit_are_rejected_before_loading():
    with pytest.raises(InputError, match=r"weights take 60\.6 GiB"):
        memory.check_free_memory(read_shape("llada2-mini"), torch.device("cpu"), torch.float32, fraction=1e-6)
