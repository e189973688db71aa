import numpy as np
import pytest
from run_directories import create_attempt, write_run
from torch.utils.data import DataLoader

from d3gen.errors import InputError
from d3gen.training.data import Curriculum, Example, TrajectoryDataset, mask_example
from d3gen.training.packing import Collator
from d3gen.training.settings import Recipe

# A prompt of 3, so that the first block of 8 has 5 tokens of the answer.
EXAMPLE = Example(np.arange(16), 3, np.array([4, 0, 1, 3, 2, 12, 5, 11, 6, 7, 10, 9, 8]))


def format_mask(mask):
    return "".join("#" if item else "." for item in mask)


def test_window_is_masked_as_the_teacher_had_it_and_complemented():
    sequence = mask_example(EXAMPLE, 8, 8, (0.5, 0.5), np.random.default_rng(0))
    assert [format_mask(copy) for copy in sequence.masked] == ["...#..###.#..##.", "....##...#.##..#"]
    assert (sequence.scored == sequence.masked).all()


def test_narrow_window_has_clean_text_before_it_and_unscored_masks_after_it():
    rng = np.random.default_rng(0)
    sequences = [mask_example(EXAMPLE, 8, 4, (0.5, 0.5), rng) for _ in range(20)]
    assert {(format_mask(item.masked[0, 8:]), format_mask(item.scored[0, 8:])) for item in sequences} == {
        ("#.#.####", "#.#....."),  # the teacher after 2 tokens of this block
        ("........", "........"),  # after 6, it had unmasked all of the second window
    }


def test_control_masks_as_many_tokens_in_any_order():
    rng = np.random.default_rng(0)
    masks = np.stack(
        [mask_example(EXAMPLE, 8, 8, (0.5, 0.5), rng, use_trajectory=False).masked[0] for _ in range(300)]
    )
    assert (masks[:, 8:].sum(1) == 4).all() and not masks[:, :3].any()
    assert np.abs(masks[:, 8:].mean(0) - 0.5).max() < 0.12


@pytest.mark.parametrize("window", [3, 4, 8])
def test_control_has_the_same_windows_and_mask_counts_as_the_trajectory(window):
    counts = set()
    for seed in range(40):
        trajectory, control = (
            mask_example(EXAMPLE, 8, window, (0.5, 0.5), np.random.default_rng(seed), use_trajectory)
            for use_trajectory in (True, False)
        )
        assert (trajectory.scored.any(0) == control.scored.any(0)).all()
        per_block = [sequence.scored.reshape(2, 2, 8).sum(-1).tolist() for sequence in (trajectory, control)]
        assert per_block[0] == per_block[1]
        counts.add(per_block[0][0][1])
    assert len(counts) > 1 or window == 8  # a narrow window's count follows the teacher's order


def test_examples_hold_the_tail_and_rank_by_step_then_confidence(tmp_path):
    dataset = TrajectoryDataset(write_run(tmp_path, [create_attempt(0), create_attempt(1, "wrong")]))
    assert len(dataset) == 1
    assert dataset[0].token_ids.tolist() == [5, 6, 7, 10, 11, 12, 2, 2]
    assert dataset[0].ranks.tolist() == [0, 4, 3, 2, 1]


def test_samples_of_one_problem_are_held_out_together(tmp_path):
    attempts = [
        create_attempt(row, sample=sample, output_ids=[10, 11, sample + 12, 2])
        for row in range(30)
        for sample in range(2)
    ]
    training, held_out = TrajectoryDataset(write_run(tmp_path, attempts, samples=2)).split(100, seed=0)
    assert len(held_out) == 6 and sorted(training + held_out) == list(range(60))
    assert {index // 2 for index in training}.isdisjoint(index // 2 for index in held_out)


def test_curriculum_widens_the_window_and_raises_the_floor(run):
    dataset = TrajectoryDataset(run)
    curriculum = Curriculum(dataset, range(24), 241, Recipe())
    assert [curriculum.get_schedule(item) for item in (0, 120, 240)] == [(4, 0), (6, 0.4), (8, 0.8)]
    sequences = list(curriculum)
    first, last = (
        np.sum([item.scored.sum(1) for item in part], 0) for part in (sequences[:24], sequences[-24:])
    )
    assert first.sum() < 0.7 * last.sum() and first[0] / first.sum() < 0.7 < last[0] / last.sum()
    epochs = [[item.token_ids[0] for item in sequences[start : start + 24]] for start in (0, 24)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24)) and epochs[0] != epochs[1]


def test_torch_data_loader_gives_batches_whose_scored_rows_are_masks(run):
    dataset = TrajectoryDataset(run)
    curriculum = Curriculum(dataset, range(len(dataset)), 12, Recipe(masks="random"))
    batches = list(DataLoader(curriculum, 4, collate_fn=Collator(dataset.block_length, dataset.mask_id)))
    assert len(batches) == 3
    for batch in batches:
        assert (batch["input_ids"][batch["scored_indices"]] == 379).all() and (batch["labels"] != 379).all()


def test_run_with_editing_is_rejected_with_the_reason(tmp_path):
    with pytest.raises(InputError, match="never to correct"):
        TrajectoryDataset(write_run(tmp_path, [create_attempt(0)], editing_threshold=0.5))


def test_trajectory_without_its_tail_is_rejected(tmp_path):
    truncated = create_attempt(0, tail_ids=[], tail_step_map=[], tail_confidence=[])
    with pytest.raises(InputError, match="last block"):
        TrajectoryDataset(write_run(tmp_path, [truncated]))
