import json
import logging
from contextlib import ExitStack

import pytest
from torch.distributed import HashStore

from d3gen.config import validate_settings
from d3gen.demo.problems import generate_problems
from d3gen.run.coordinator import Coordinator
from d3gen.run.job import prepare_job
from d3gen.run.reading import Run
from d3gen.run.worker.process import WorkerContext, run_worker


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The settings of a small job. Every fourth ground truth is false, so some attempts always fail."""
    data = tmp_path_factory.mktemp("problems") / "problems.jsonl"
    with data.open("w") as file:
        for idx, (question, answer) in enumerate(generate_problems("test")[:36]):
            print(json.dumps({"question": question, "answer": answer if idx % 4 else "-1"}), file=file)
    return {"model": "demo", "data": str(data), "device": "cpu", "gen_length": 128}


@pytest.fixture(scope="session")
def generate(job):
    """One worker in this process: a whole launch, without the cost of starting processes."""

    def generate(out, **settings):
        prepared = prepare_job(validate_settings(job | {"out": out} | settings))
        coordinator, handlers = Coordinator(HashStore(), 0, 1, 60), logging.root.handlers[:]
        try:
            with ExitStack() as stack:
                run_worker(prepared, WorkerContext(coordinator, 0, 1, stack, stack))
        finally:
            coordinator.wait_for_shutdown(0)
            logging.captureWarnings(False)
            logging.root.handlers[:] = handlers
        return Run(out)

    return generate


@pytest.fixture(scope="session")
def reference(generate, tmp_path_factory):
    """The job, run with no faults."""
    run = generate(tmp_path_factory.mktemp("reference"))
    assert 0 < len(run.kept_entries) < 36
    return run
