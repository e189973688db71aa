"""Lends CPU workers the stand-in's GPUs, so that a real `d3gen generate --device cpu` measures energy.

NVML_STANDIN_WORKERS holds each rank's UUIDs as JSON: [["GPU-b"], ["GPU-a"]].
"""

import json
import os
import time

if "NVML_STANDIN_WORKERS" in os.environ:
    from d3gen.power.sampler import PowerSampler

    def lend(self, gpu_uuids, path, init=PowerSampler.__init__):
        rank = int(path.stem.rpartition("-")[2]) if path else 0
        init(self, json.loads(os.environ["NVML_STANDIN_WORKERS"])[rank], path)

    def linger(self, *exception, leave=PowerSampler.__exit__):
        time.sleep(1.5)  # a job small enough for a test is over within a few samples
        leave(self, *exception)

    PowerSampler.__init__, PowerSampler.__exit__ = lend, linger
