import json

import numpy as np
import pytest
from support import get_shared_path

from d3gen.power.energy import read_energy
from d3gen.power.trace import write_trace

EPOCH = 1_800_000_000.03


def write_samples(path, gpu, start, end, watts=100, counter=None):
    """A worker's file. `watts` and `counter` may be functions of the time; the counter follows the watts."""
    lines = [{"gpus": [gpu]}]
    for time in np.arange(start * 10, end * 10 + 1) / 10:
        joules = counter(time) if counter else 5e6 + watts * time
        lines.append([EPOCH + time, [watts(time) if callable(watts) else watts], [joules]])
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_and_read_trace(directory):
    assert write_trace(
        directory, directory / "power.tsv", 64, {"model": "org/a+b\t", "temperatures": [0, 0.1]}
    )
    header, *rows = [line.split("\t") for line in (directory / "power.tsv").read_text().splitlines()]
    return dict(zip(header, zip(*rows, strict=True), strict=True))


def integrate_power(columns):
    return np.trapezoid(
        np.array(columns["power_total_W"], float), np.array(columns["relative_time_s"], float)
    )


def test_energy_sums_workers_and_launches_without_downtime(tmp_path):
    write_samples(tmp_path / "0001-0.jsonl", "GPU-a", 0, 10)
    write_samples(tmp_path / "0001-1.jsonl", "GPU-b", 0, 10, watts=300)
    write_samples(tmp_path / "0002-0.jsonl", "GPU-a", 15, 25)
    energy = read_energy(tmp_path)
    assert energy.energy_j == pytest.approx(5000)
    assert energy.kwh == pytest.approx(5000 / 3_600_000)
    assert (energy.divide_by(10), energy.divide_by(0)) == (pytest.approx(500), None)
    columns = write_and_read_trace(tmp_path)
    assert integrate_power(columns) == pytest.approx(5000, rel=0.01)
    assert set(zip(columns["power_total_W"], columns["num_gpus"], strict=True)) == {
        ("400.000", "2"),
        ("100.000", "1"),
    }
    assert int(columns["timestamp"][-1]) - int(columns["timestamp"][0]) == 25


def test_shared_gpu_counts_once(tmp_path):
    for worker, (start, end) in enumerate([(0, 10), (2, 6), (4.05, 20.05)]):
        write_samples(tmp_path / f"0001-{worker}.jsonl", "GPU-a", start, end)
    assert read_energy(tmp_path).energy_j == pytest.approx(2005)
    assert set(write_and_read_trace(tmp_path)["power_total_W"]) == {"100.000"}


def test_suspension_is_excluded(tmp_path):
    path = tmp_path / "0001-0.jsonl"
    write_samples(path, "GPU-a", 0, 100)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:102] + lines[-101:]))
    assert read_energy(tmp_path).energy_j == pytest.approx(2000)


@pytest.mark.parametrize(
    ("counter", "source"),
    [
        (lambda time: 100 * time + 1 if round(time * 10) % 4 == 0 else None, "counter"),
        (lambda time: 100 * time + (9e6 if time < 5 else 0), "mixed"),
        (lambda time: 100 * min(time, 5) + 1, "mixed"),
        (lambda time: 7.0, "integral"),
    ],
    ids=["flaky", "reset", "stalls", "constant"],
)
def test_faulty_counter_gives_correct_total(tmp_path, counter, source):
    write_samples(tmp_path / "0001-0.jsonl", "GPU-a", 0, 10, counter=counter)
    energy = read_energy(tmp_path)
    assert (energy.energy_j, energy.source) == (pytest.approx(1000), source)


def test_long_outage_is_neither_interpolated_nor_zero(tmp_path):
    write_samples(
        tmp_path / "0001-0.jsonl", "GPU-a", 0, 100, lambda t: None if 20 < t < 70 else 100, lambda t: None
    )
    write_samples(tmp_path / "0001-1.jsonl", "GPU-b", 0, 100)
    energy = read_energy(tmp_path)
    assert energy.energy_j is None
    assert (energy.measured_j, energy.coverage) == pytest.approx((15_000, 0.75))
    assert set(write_and_read_trace(tmp_path)["power_total_W"]) == {"200.000"}


def test_one_failed_sensor_makes_total_unknown(tmp_path):
    for gpu in range(31):
        write_samples(tmp_path / f"0001-{gpu}.jsonl", f"GPU-{gpu}", 0, 1)
    write_samples(tmp_path / "0001-31.jsonl", "GPU-31", 0, 1, None, lambda time: None)
    assert read_energy(tmp_path).energy_j is None


def test_file_truncated_at_any_byte_is_read(tmp_path):
    path = tmp_path / "0001-0.jsonl"
    write_samples(path, "GPU-a", 0, 0.3)
    content = path.read_bytes()
    totals = []
    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        totals.append(read_energy(tmp_path).energy_j)
    assert list(dict.fromkeys(totals)) == [None, *map(pytest.approx, [10, 20, 30])]


def test_no_samples_give_no_energy_and_no_trace(tmp_path):
    assert read_energy(tmp_path / "absent").energy_j is None
    assert not write_trace(tmp_path, tmp_path / "power.tsv", 8, {})
    assert not list(tmp_path.iterdir())


def test_trace_columns_match_public_trace(tmp_path):
    write_samples(tmp_path / "0001-0.jsonl", "GPU-a", 0, 1)
    columns = write_and_read_trace(tmp_path)
    assert set(columns["max_num_seqs"]) == {"64"}
    assert set(columns["folder_name"]) == {
        "num_gpus+1+max_num_seqs+64+model+org%2Fa%2Bb%09+temperatures+0,0.1"
    }
    assert list(columns) == get_shared_path("samples/power_trace.tsv").read_text().splitlines()[0].split("\t")
