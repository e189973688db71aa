"""Distributes the pending (idx, sample) tasks over the workers, in input order."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from d3gen.records import Attempt
from d3gen.run.storage.index import Entries, hash_trajectory
from d3gen.run.storage.manifest import AttemptConfig

if TYPE_CHECKING:
    from torch.distributed import Store

TARGET_MARGIN = 1.25  # tasks in flight, relative to the number that the target is expected to need
MIN_IN_FLIGHT = 8  # per worker: near the target, a smaller batch would only add rounds


class WorkQueue:
    """Every worker has the same list of (idx, sample) tasks, and the store has the index of the next one.

    A claim lasts until its task is done or the launch ends, so no task is ever stranded.
    """

    def __init__(self, store: "Store", tasks: NDArray[np.intp], world_size: int) -> None:
        self._store, self._tasks, self._world_size = store, tasks, world_size
        self._max_in_flight = len(tasks)
        self._num_unreported = self.num_in_flight = 0
        self.is_exhausted = not len(tasks)

    def claim_tasks(self, capacity: int) -> list[list[int]]:
        """A worker holds at most its fraction of the unfinished tasks, which spreads out a job's tail."""
        # The store is not queried while this worker is at its last known limit.
        if self.is_exhausted or min(capacity, self._max_in_flight - self.num_in_flight) <= 0:
            return []
        self._max_in_flight = self._get_max_in_flight(self._store.add("finished", self._num_unreported))
        self._num_unreported = 0
        count = max(0, min(capacity, self._max_in_flight - self.num_in_flight))
        end = self._store.add("claimed", count)
        self.is_exhausted = end >= len(self._tasks) or not self._max_in_flight
        claimed: list[list[int]] = self._tasks[end - count : end].tolist()
        self.num_in_flight += len(claimed)
        return claimed

    def is_fully_claimed(self) -> bool:
        return self._store.add("claimed", 0) >= len(self._tasks)

    def finish_task(self) -> None:
        self.num_in_flight -= 1
        self._num_unreported += 1

    def count_kept(self, record: Attempt) -> bool:
        """Whether this correct record counts toward a target."""
        return False

    def _get_max_in_flight(self, num_finished: int) -> int:
        return math.ceil((len(self._tasks) - num_finished) / self._world_size)


class TargetQueue(WorkQueue):
    """Stops once the claimed prefix of the input holds `target_kept` distinct correct trajectories.

    Every claimed task is still finished, so the first `target_kept` in input order are among them.
    """

    def __init__(
        self, store: "Store", tasks: NDArray[np.intp], world_size: int, config: AttemptConfig, kept: Entries
    ) -> None:
        """`kept` are the trajectories of earlier launches."""
        super().__init__(store, tasks, world_size)
        assert config.target_kept
        self._target, self._drops_duplicates = config.target_kept, config.drops_duplicates
        task_pairs, kept_pairs = tasks[:, 0] * config.samples + tasks[:, 1], config.get_pair_indices(kept)
        is_final = ~np.isin(kept_pairs, task_pairs)  # a pair that is decoded again may lose its trajectory
        self._stored_hashes = set(kept["trajectory_hash"][is_final].tolist())
        self._num_stored_before = np.searchsorted(kept_pairs[is_final], task_pairs)  # per task
        self.is_exhausted = self.is_exhausted or self._num_stored_before[0] >= self._target

    def is_fully_claimed(self) -> bool:
        return self._count_missing() <= 0

    def count_kept(self, record: Attempt) -> bool:
        if self._drops_duplicates:
            digest = hash_trajectory(record)
            if digest in self._stored_hashes or self._store.add(f"trajectory/{digest}", 1) > 1:
                return False
        self._store.add("kept", 1)
        return True

    def _count_missing(self) -> int:
        """Trajectories that are not yet assured, or 0 if no task is left to supply them."""
        if (next_task := self._store.add("claimed", 0)) >= len(self._tasks):
            return 0
        return self._target - self._store.add("kept", 0) - int(self._num_stored_before[next_task])

    def _get_max_in_flight(self, num_finished: int) -> int:
        if (num_missing := self._count_missing()) <= 0:
            return 0
        tasks_per_kept = (num_finished + 1) / (self._store.add("kept", 0) + 1)
        num_expected = math.ceil(TARGET_MARGIN * num_missing * tasks_per_kept / self._world_size)
        return min(max(MIN_IN_FLIGHT, num_expected), super()._get_max_in_flight(num_finished))
