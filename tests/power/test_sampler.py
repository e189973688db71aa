import importlib.util
import json
import sys
import threading
import time
from pathlib import Path

import pytest

from d3gen.power import nvml as nvml_module
from d3gen.power import sampler
from d3gen.power.energy import read_energy
from d3gen.power.sampler import PowerSampler
from d3gen.power.samples import read_latest_watts


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.setenv(
        "NVML_STANDIN", json.dumps([{"uuid": f"GPU-{n}", "watts": 100 * (n + 1)} for n in range(4)])
    )
    spec = importlib.util.spec_from_file_location("pynvml", Path(__file__).parent / "standin" / "pynvml.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "pynvml", module)
    spec.loader.exec_module(module)
    monkeypatch.setattr(nvml_module, "pynvml", module)
    return module


def sample_power(uuids, directory, seconds=0.3):
    with PowerSampler(uuids, directory / "0001-0.jsonl") as power:
        time.sleep(seconds)
    return power, read_energy(directory)


def test_gpus_are_found_by_torch_uuid(nvml, tmp_path):
    power, energy = sample_power(["3", "GPU-1", "3"], tmp_path)
    assert power.watts == read_latest_watts(tmp_path, since=0) == 400 + 200
    assert (energy.source, energy.gpus, energy.coverage) == ("counter", 2, 1)
    assert power.energy_j == energy.energy_j == pytest.approx(300 * energy.gpu_seconds, rel=0.1)
    assert read_latest_watts(tmp_path, since=time.time() + 60) is None
    assert nvml._nvmlLib_refcount == 0


def test_instantaneous_power_is_preferred_to_average(nvml):
    nvml.GPUS[0]["average_watts"] = 55
    assert nvml_module.Sensor("GPU-0").read_watts() == 100
    nvml.GPUS[0]["fails"] = ["instant"]
    assert nvml_module.Sensor("GPU-0").read_watts() == 55


def test_power_is_integrated_without_counter(nvml, tmp_path, caplog):
    nvml.GPUS[0]["fails"] = ["counter"]
    _, energy = sample_power(["0"], tmp_path)
    assert energy.source == "integral"
    assert energy.energy_j == pytest.approx(100 * energy.gpu_seconds)
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "failure", [{"fails": ["counter", "instant", "power"]}, {"watts": 0}, {"uuid": "MIG-0"}]
)
def test_gpu_without_readings_makes_total_unknown(nvml, tmp_path, failure):
    nvml.GPUS[0] |= failure
    power, energy = sample_power(["0", "1"], tmp_path)
    assert power.watts is power.energy_j is energy.energy_j is read_latest_watts(tmp_path, since=0) is None
    assert energy.coverage == pytest.approx(0.5)
    assert energy.measured_j > 0


def test_missing_driver_gives_no_energy(nvml, tmp_path, monkeypatch):
    monkeypatch.setattr(nvml.Library, "nvmlInitWithFlags", lambda *_: nvml.NVML_ERROR_DRIVER_NOT_LOADED)
    power, energy = sample_power(["0"], tmp_path)
    assert power.watts is power.energy_j is energy.energy_j is energy.measured_j is None


def test_hanging_sensor_does_not_block_worker(nvml, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(sampler, "SENSOR_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(nvml.Library, "nvmlInitWithFlags", lambda *_: release.wait() and 0)
    with PowerSampler(["0"], None) as power:
        pass
    assert power.energy_j is None
    release.set()
    power._thread.join()


def test_unwritable_directory_does_not_stop_sampling(nvml, tmp_path, caplog):
    (tmp_path / "power").write_text("in the way")
    power, _ = sample_power(["0"], tmp_path / "power")
    assert power.energy_j > 0
    assert [record.message[:26] for record in caplog.records] == ["cannot write power samples"]


def test_cpu_worker_writes_nothing(tmp_path):
    power, energy = sample_power([], tmp_path, seconds=0)
    assert power.watts is power.energy_j is energy.energy_j is None
    assert not list(tmp_path.iterdir())
