"""The real pynvml bindings over a stand-in for the driver's library. Put this directory on PYTHONPATH.

NVML_STANDIN holds the GPUs as JSON, in NVML's order:
    [{"uuid": "GPU-a", "watts": 300}, {"uuid": "GPU-b", "watts": 70, "fails": ["counter"]}]
What can fail is "counter", "instant" (the field) and "power" (the plain call).
"""

import ctypes
import json
import os
import sysconfig
import time
from pathlib import Path

_source = Path(sysconfig.get_path("purelib")) / "pynvml.py"
exec(compile(_source.read_text(), _source, "exec"))

SUCCESS, NOT_SUPPORTED, NOT_FOUND = 0, 3, 6
GPUS = json.loads(os.environ.get("NVML_STANDIN", "[]"))  # tests in the same process may change it


def _gpu(device):
    return GPUS[ctypes.cast(device, ctypes.c_void_p).value - 1]


def _answer(gpu, quantity, out, value):
    if quantity in gpu.get("fails", ()):
        return NOT_SUPPORTED
    out._obj.value = round(value)
    return SUCCESS


class Library:
    """Each method is the C function of its name: it fills in its last argument and returns a status."""

    def nvmlInitWithFlags(self, flags):
        return SUCCESS

    def nvmlShutdown(self):
        return SUCCESS

    def nvmlErrorString(self, status):
        return b"Unknown Error"

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(GPUS)
        return SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, device):
        ctypes.cast(device, ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1
        return SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, device):
        for index, gpu in enumerate(GPUS):
            if gpu["uuid"] == uuid.value.decode():
                return self.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(index), device)
        return NOT_FOUND

    def nvmlDeviceGetPowerUsage(self, device, milliwatts):
        gpu = _gpu(device)
        return _answer(gpu, "power", milliwatts, gpu.get("average_watts", gpu["watts"]) * 1000)

    def nvmlDeviceGetFieldValues(self, device, count, fields):
        gpu, field = _gpu(device), fields._obj[0]
        if field.fieldId == 186 and "instant" not in gpu.get("fails", ()):
            field.value.uiVal = round(gpu["watts"] * 1000)
        else:
            field.nvmlReturn = NOT_SUPPORTED
        return SUCCESS

    def nvmlDeviceGetTotalEnergyConsumption(self, device, millijoules):
        gpu = _gpu(device)
        return _answer(gpu, "counter", millijoules, gpu["watts"] * time.monotonic() * 1000)


nvmlLib = Library()
