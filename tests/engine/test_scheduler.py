import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from d3gen.engine.page_allocator import NULL_PAGE
from d3gen.engine.scheduler import PagedScheduler
from d3gen.kernels import PAGE_SIZE


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    jobs=st.lists(st.tuples(st.integers(0, 100), st.integers(1, 3)), min_size=1, max_size=12),
    length=st.sampled_from([4, 7, 32, 40]),
    pages=st.integers(7, 20),
    max_num_tokens=st.integers(40, 400),
)
def test_every_block_attends_to_its_final_prefix_under_preemption(jobs, length, pages, max_num_tokens):
    """Each job is a prompt length and a count of blocks, which take two steps each."""
    scheduler = PagedScheduler(4, pages, length, max_num_tokens)
    waiting, job_by_index, steps_left = list(enumerate(jobs)), {}, {}
    cache = np.full(((pages + 1) * PAGE_SIZE, 2), -1)  # the job and position whose final key a slot holds

    def get_slots(seq_index, positions):
        return (
            scheduler.allocator.page_table[seq_index, positions // PAGE_SIZE] * PAGE_SIZE
            + positions % PAGE_SIZE
        )

    for _ in range(2000):
        while waiting and scheduler.free_seq_indices:
            job, (prompt, blocks) = waiting.pop()
            seq_index = scheduler.add_request(prompt // length * length)
            job_by_index[seq_index], steps_left[seq_index] = job, 2 * blocks
        if not len(scheduler):
            break
        scheduled = scheduler.schedule()
        assert 0 < len(scheduled.seq_indices) * length <= max_num_tokens
        for index, (seq_index, start) in enumerate(zip(scheduled.seq_indices, scheduled.starts, strict=True)):
            positions = np.arange(start, start + length)
            assert NULL_PAGE not in get_slots(seq_index, positions) // PAGE_SIZE
            cache[get_slots(seq_index, positions), 0] = (
                job_by_index[seq_index] if index >= scheduled.num_active else -1
            )
            cache[get_slots(seq_index, positions), 1] = positions
        for seq_index, start in zip(scheduled.seq_indices, scheduled.starts, strict=True):
            assert cache[get_slots(seq_index, np.arange(start))].tolist() == [
                [job_by_index[seq_index], i] for i in range(start)
            ]
        for seq_index in scheduled.seq_indices[: scheduled.num_active]:
            steps_left[seq_index] -= 1
            if not steps_left[seq_index]:
                scheduler.free_requests(np.array([seq_index]))
            elif steps_left[seq_index] % 2 == 0:
                scheduler.advance_blocks(np.array([seq_index]))
    assert not len(scheduler) and not scheduler.allocator.num_allocated.any()


def test_newest_request_is_preempted_when_the_cache_runs_out():
    scheduler = PagedScheduler(max_num_seqs=2, num_pages=5, block_length=PAGE_SIZE, max_num_tokens=2048)
    older, newer = scheduler.add_request(PAGE_SIZE), scheduler.add_request(PAGE_SIZE)
    assert scheduler.schedule().num_active == 2
    scheduler.advance_blocks(np.array([older, newer]))
    scheduled = scheduler.schedule()
    assert (scheduled.seq_indices.tolist(), scheduled.starts.tolist()) == (
        [older, older],
        [64, 32],
    )  # a step and its commit
    scheduler.free_requests(np.array([older]))
    assert scheduler.schedule().starts.tolist() == [64, 0, 32]
