"""One GPU's power and energy readings, through NVML."""

import logging
from collections.abc import Callable
from typing import Any

import pynvml

log = logging.getLogger(__name__)


def to_nvml_uuid(uuid: str) -> str:
    """torch prints a device's UUID without the prefix that NVML asks for."""
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


class Sensor:
    """A reading that fails is None, and is tried again next time. A reading of zero is invalid too.

    The device is found by UUID, since NVML's indices are not CUDA's. A MIG slice is not found, and its
    parent is not read instead, because the parent's power includes other tenants.
    """

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self._started = False
        self._device: Any = None
        self._warned: set[str] = set()

    def read_watts(self) -> float | None:
        return self._read("power", _read_milliwatts)

    def read_counter_joules(self) -> float | None:
        """Energy since the driver loaded."""
        return self._read("energy counter", pynvml.nvmlDeviceGetTotalEnergyConsumption)

    def close(self) -> None:
        try:
            if self._started:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError as error:
            log.warning("NVML did not shut down: %s", error)

    def _read(self, quantity: str, read_thousandths: Callable[[Any], int]) -> float | None:
        try:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            if self._device is None:
                self._device = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
            return read_thousandths(self._device) / 1000 or None
        except Exception as error:  # a sensor failure must not stop the run
            if quantity not in self._warned:
                self._warned.add(quantity)
                log.warning("cannot read the %s of %s: %s", quantity, self.uuid, error)
            return None


def _read_milliwatts(device: Any) -> int:
    """The instantaneous field where the driver has it: on an H100 the plain call averages over a second."""
    try:
        field = pynvml.nvmlDeviceGetFieldValues(device, [pynvml.NVML_FI_DEV_POWER_INSTANT])[0]
        if field.nvmlReturn == pynvml.NVML_SUCCESS:
            return field.value.uiVal
    except (pynvml.NVMLError, AttributeError):  # an old driver, or old bindings from another package
        pass
    return pynvml.nvmlDeviceGetPowerUsage(device)
