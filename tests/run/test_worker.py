"""The work queue, worker loop, monitor and coordinator, around a scripted engine."""

import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from run_directories import create_manifest
from torch.distributed import HashStore

from d3gen.answers.verifier import MathVerifier
from d3gen.config import validate_settings
from d3gen.errors import D3genError, Stopped
from d3gen.records import Problem, Trajectory
from d3gen.run.coordinator import Coordinator, ExitStatus, LaunchTerminated, create_launch_store
from d3gen.run.metrics.progress import Progress
from d3gen.run.reading import Run
from d3gen.run.storage.lock import stop_on_full_disk
from d3gen.run.storage.parts import JsonlWriter
from d3gen.run.work_queue import WorkQueue
from d3gen.run.worker.loop import WorkerLoop
from d3gen.run.worker.monitor import WorkerMonitor

TOKENIZER = SimpleNamespace(
    encode=lambda questions: [[1]] * len(questions), decode=lambda ids: rf"\boxed{{{ids[0]}}}"
)


class ScriptedStream:
    """Each step ends the oldest request. Problem n is right from attempt n % 3 on."""

    tokens_unmasked = denoising_steps = 0

    def __init__(self, batch_size):
        self.batch_size, self.queue, self.seen = batch_size, [], []

    def __len__(self):
        return len(self.queue)

    @property
    def capacity(self):
        return max(0, self.batch_size - len(self.queue))

    def submit(self, request, high_priority=False):
        self.queue.insert(0 if high_priority else len(self.queue), request)

    def step(self):
        request = self.queue.pop(0)
        self.seen.append((*request.key, request.temperature))
        self.denoising_steps += 1
        tails = {"tail_ids": [], "tail_step_map": [], "tail_confidence": [], "edits": []}
        answer = [int(request.key[2] >= request.key[0] % 3)]
        return [
            (
                request,
                Trajectory(output_ids=answer, step_map=[0], confidence=[1.0], steps=1, finish="eos", **tails),
            )
        ]


def create_loop(directory, rows, launch=1, verifier=None, **settings):
    create_manifest(rows, **settings).write(directory)
    run, part = Run(directory), JsonlWriter(directory / "parts" / f"{launch:04d}-a-000.jsonl")
    problems = [Problem(idx, str(idx), "?", "1") for idx in range(rows)]
    job = SimpleNamespace(
        problems=problems, tokenizer=TOKENIZER, settings=validate_settings(run.manifest.settings)
    )
    queue = WorkQueue(HashStore(), run.outcomes.get_pending(), 1)
    return WorkerLoop(job, run.config, run.outcomes, queue, verifier or MathVerifier(), part)


def create_monitor(loop, load_engine, stall_timeout):
    settings = validate_settings(create_manifest(1, stall_timeout=stall_timeout).settings)
    return closing(WorkerMonitor(loop, load_engine, settings))


def decode_rows(directory, rows, launch=1, **settings):
    loop = create_loop(directory, rows, launch, **settings)
    before, stream = Progress.from_run(Run(directory)), ScriptedStream(4)
    loop.run(stream)
    assert before + loop.progress == Progress.from_run(Run(directory)), "live counts differ from the parts'"
    return sorted(stream.seen)


def test_failure_is_retried_at_next_temperature_and_nothing_is_decoded_twice(tmp_path):
    assert decode_rows(tmp_path, 3) == [
        (0, 0, 0, 0),
        (1, 0, 0, 0),
        (1, 0, 1, 0.1),
        (2, 0, 0, 0),
        (2, 0, 1, 0.1),
    ]
    assert decode_rows(tmp_path, 3, launch=2) == []
    assert decode_rows(tmp_path, 4, launch=3) == [(3, 0, 0, 0)]
    assert decode_rows(tmp_path, 4, launch=4, temperatures="0,0.1,0.7") == [(2, 0, 2, 0.7)]
    added = decode_rows(tmp_path, 4, launch=5, temperatures="0,0.1,0.7", samples=2)
    assert {sample for _, sample, _, _ in added} == {1}
    assert (len(Run(tmp_path).kept_entries), Run(tmp_path).is_duplicate.sum()) == (4, 4)


def test_corrupt_first_attempt_is_decoded_again_without_its_retry(tmp_path):
    decode_rows(tmp_path, 2)
    (part,) = tmp_path.glob("parts/*")
    part.write_bytes(part.read_bytes().replace(b'"reason":"wrong"', b'"reason":"wr'))
    assert decode_rows(tmp_path, 2, launch=2) == [(1, 0, 0, 0)]


def test_slow_verification_blocks_neither_decoding_nor_other_verifications(tmp_path):
    first_call, release = threading.Lock(), threading.Event()

    def verify_slowly_once(*arguments):
        if first_call.acquire(blocking=False):
            assert release.wait(30)
        return MathVerifier().verify(*arguments)

    loop = create_loop(
        tmp_path, 30, verifier=SimpleNamespace(verify=verify_slowly_once, identity=None, num_threads=4)
    )
    with ThreadPoolExecutor() as pool:
        future = pool.submit(loop.run, ScriptedStream(4))
        while loop.progress.done < 29 and not future.done():
            time.sleep(0.01)
        release.set()
        future.result()
    assert loop.progress.done == 30


def test_full_disk_stops_worker_and_closes_part(tmp_path, monkeypatch):
    loop = create_loop(tmp_path, 5)
    with monkeypatch.context() as patch:
        patch.setattr(loop.part, "_create_file", lambda: open("/dev/full", "wb", buffering=0))  # noqa: PTH123, SIM115
        with pytest.raises(Stopped, match=r"0001-a-000\.jsonl: No space left"), stop_on_full_disk():
            loop.run(ScriptedStream(4))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        loop.part.append({})


def test_stalled_engine_is_detected(tmp_path):
    loop, stream, step_started = create_loop(tmp_path, 5), ScriptedStream(4), threading.Event()
    stream.step = lambda: step_started.set() or loop.stop_event.wait() * []
    engine = SimpleNamespace(open=lambda _: stream, close=lambda: None, batch_size=4, gpu_uuids=[])
    with create_monitor(loop, lambda: engine, stall_timeout=2) as monitor:
        assert step_started.wait(30)
        for _ in range(3):
            monitor.tick()
        with pytest.raises(D3genError, match="stalled"):
            monitor.tick()


def test_loading_worker_is_abandoned_once_all_work_is_claimed(tmp_path):
    loop = create_loop(tmp_path, 5)
    with create_monitor(loop, loop.stop_event.wait, stall_timeout=1) as monitor:
        monitor.tick()
        monitor.tick()
        assert not monitor.is_finished()
        loop.queue.claim_tasks(5)
        monitor.tick()
        assert monitor.is_finished()


def test_small_job_is_spread_over_all_workers():
    store, pending = HashStore(), np.zeros((10, 2), int)
    queues = [WorkQueue(store, pending, 4) for _ in range(4)]
    assert [len(item.claim_tasks(1000)) + len(item.claim_tasks(1000)) for item in queues] == [3, 3, 3, 1]


def test_workers_of_unequal_speed_claim_each_task_once_and_finish_together():
    store, pending, batch_size, speeds = HashStore(), np.arange(6000).reshape(-1, 2), 16, [1, 2, 5]
    queues, claimed, end_ticks, tick = [WorkQueue(store, pending, 3) for _ in speeds], [], {}, 0
    while len(end_ticks) < 3:
        tick += 1
        for item, speed in zip(queues, speeds, strict=True):
            claimed += item.claim_tasks(batch_size - item.num_in_flight)
            for _ in range(min(speed, item.num_in_flight)):
                item.finish_task()
            if item.is_exhausted and not item.num_in_flight:
                end_ticks.setdefault(speed, tick)
    assert sorted(claimed) == pending.tolist()
    assert (
        max(end_ticks.values()) - min(end_ticks.values()) <= batch_size
    )  # one batch of the slowest, of 375 ticks


def test_restart_on_same_store_sees_no_old_keys():
    store = HashStore()
    for order in ([0, 1, 2], [0, 2, 1], [2, 1, 0]):
        with ThreadPoolExecutor() as pool:
            futures = []
            for rank in order:
                futures.append(pool.submit(create_launch_store, store, rank, 3))
                time.sleep(0.1)  # so that whoever comes first meets the last launch's handshakes
            assert [item.result().add("claimed", 1) for item in futures] == [1, 2, 3]


def test_restarted_worker_terminates_previous_launch():
    store = HashStore()
    previous = Coordinator(create_launch_store(store, 0, 1), 0, 1, 60)
    assert not create_launch_store(store, 0, 1).check(["exit"])
    assert previous.terminate(0).code == 1
    previous.wait_for_shutdown(0)


@pytest.fixture
def coordinators():
    store = HashStore()
    leader, peer = Coordinator(store, 0, 2, 60), Coordinator(store, 1, 2, 60)
    yield leader, peer
    peer.wait_for_shutdown(1)
    leader.wait_for_shutdown(1)


def test_broadcast_splits_large_payload(coordinators):
    leader, peer = coordinators
    leader.broadcast("key", payload := os.urandom(3_000_000))
    assert peer.receive("key") == payload


def test_first_exit_status_propagates_to_all_ranks(coordinators):
    leader, peer = coordinators
    peer.terminate(3, "disk full")
    with pytest.raises(LaunchTerminated):
        leader.receive("never sent")
    assert leader.terminate(1, "later") == peer.exit_status == ExitStatus(3, 1, "disk full")


@pytest.mark.parametrize("rank", [0, 1])
def test_missing_heartbeat_terminates_launch(rank, monkeypatch):
    monkeypatch.setattr("d3gen.run.coordinator.HEARTBEAT_SECONDS", 0.01)
    store = HashStore()
    store.add(f"heartbeat/{1 - rank}", 1)
    coordinator = Coordinator(store, rank, 2, stall_timeout=0.1)
    with pytest.raises(LaunchTerminated):
        coordinator.receive("never sent")
    assert coordinator.exit_status.code == 1
    assert f"worker {1 - rank} is unresponsive" in coordinator.exit_status.message
    coordinator.wait_for_shutdown(0)
