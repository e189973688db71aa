"""Each format, read the way its consumer reads it."""

import json

import datasets
import msgspec
import pytest
from huggingface_hub import DatasetCard
from run_directories import create_attempt
from support import read_jsonl

from d3gen.errors import InputError
from d3gen.export.exporter import export_run
from d3gen.export.formats import d3llm, parquet
from d3gen.power.energy import Energy
from d3gen.problems.tokenizer import load_tokenizer
from d3gen.records import Message

EMPTY_OUTPUT = {"output_ids": [], "step_map": [], "confidence": [], "finish": "too_long", "llm_answer": None}


def test_dense_rows_follow_step_then_confidence_then_position(create_run, tmp_path):
    decoded = {"output_ids": [10, 11, 12, 13], "step_map": [1, 0, 1, 1], "confidence": [0.5, 0.1, 0.9, 0.5]}
    export_run(
        create_run([create_attempt(0, prompt_ids=[5], **decoded)], mask_id=1), "d3llm", tmp_path / "out"
    )
    assert datasets.load_from_disk(tmp_path / "out").to_list() == [
        {
            "idx": 0,
            "question": "What is 0 + 1?",
            "prompt_ids": [5],
            "trajectory": [[5, 1, 11, 1, 1], [5, 1, 11, 12, 1], [5, 10, 11, 12, 1], [5, 10, 11, 12, 13]],
            "final_output": [5, 10, 11, 12, 13],
            "generated_text": r"\boxed{1}",
            "llm_answer": "1",
            "gt_answer": "1",
            "is_correct": True,
        }
    ]


def test_d3llm_indexing_gives_the_requested_mask_ratio(
    create_run, create_answer, prompt_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(d3llm, "BATCH_CELLS", 20_000)
    width, attempts = 8, [create_answer(idx) for idx in range(12)]
    for item in attempts:  # blocks of `width`, item finished before the next begins
        item.step_map = [100 * (position // width) + step for position, step in enumerate(item.step_map)]
    export_run(create_run(attempts), "d3llm", tmp_path / "out")
    for row, item in zip(datasets.load_from_disk(tmp_path / "out"), attempts, strict=True):
        rows, prompt = row["trajectory"], len(row["prompt_ids"])
        assert rows[-1] == row["final_output"] == item.prompt_ids + item.output_ids
        for start in range(0, len(item.output_ids) - width + 1, width):
            for ratio in (0.25, 0.5, 0.75):
                state = rows[min(start + int((1 - ratio) * width), len(rows) - 1)]
                window = state[prompt + start :][:width]
                assert window.count(prompt_tokenizer.hf_tokenizer.mask_token_id) == ratio * width - 1
                assert state[: prompt + start] == row["final_output"][: prompt + start]


def test_oversized_dense_exports_are_reported(create_run, create_answer, tmp_path, monkeypatch):
    run = create_run([create_answer(0), create_answer(50)])
    monkeypatch.setattr(d3llm, "MAX_CELLS", 5000)
    assert list(export_run(run, "d3llm", tmp_path / "out").excluded.values()) == [1]
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10}))
    with pytest.raises(InputError, match="GB free"):
        export_run(run, "d3llm", tmp_path / "other")


def test_tracerl_step_maps_fit_the_text_as_the_trainer_tokenizes_it(
    create_run, create_answer, prompt_tokenizer, tmp_path
):
    valid = [create_answer(0), create_answer(1, "wrong"), create_answer(2, "unverified")]
    letter_by_letter = [ids[0] for ids in prompt_tokenizer.tokenize(list("How many"))]
    invalid = [
        create_answer(3, output_ids=letter_by_letter),
        create_answer(4, question="Is <|mask|> a word?"),
    ]
    result = export_run(create_run(valid + invalid), "tracerl", tmp_path / "out.json", include_failed=True)
    assert (result.rows, [cause.split()[1] for cause in result.excluded]) == (3, ["response", "prompt"])

    rows = json.loads((tmp_path / "out.json").read_text())
    tokenizer = prompt_tokenizer.hf_tokenizer
    for row, item in zip(rows, valid, strict=True):
        assert tokenizer(row["prompt"], add_special_tokens=False).input_ids == item.prompt_ids
        assert tokenizer(row["response"], add_special_tokens=False).input_ids == item.output_ids
        assert [step - 1 for step in row["step_map"]] == item.step_map
        assert min(row["step_map"]) == 1
    assert [row["reward"] for row in rows] == [1.0, 0.0, None]
    assert datasets.load_dataset("json", data_files=str(tmp_path / "out.json"))["train"].to_list() == rows


def test_tracerl_needs_the_tokenizer_of_the_run(create_run, create_answer, prompt_tokenizer, tmp_path):
    run = create_run([create_answer(0)], model="/moved/away")
    with pytest.raises(InputError, match=r"/moved/away.*--tokenizer"):
        export_run(run, "tracerl", tmp_path / "out.json")
    other = load_tokenizer(prompt_tokenizer.directory)
    other.add_tokens(["<new>"])
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="not the one that the run used"):
        export_run(run, "tracerl", tmp_path / "out.json", tokenizer=str(tmp_path / "other"))
    assert export_run(run, "tracerl", tmp_path / "out.json", tokenizer="demo").rows == 1


def test_messages_give_the_teachers_prompt_and_answer_again(
    create_run, create_answer, prompt_tokenizer, tmp_path
):
    attempts = [create_answer(0), create_answer(1, question=r"Put the answer to 1 + 1 in \boxed{}.")]
    export_run(create_run(attempts), "messages", tmp_path / "out.jsonl")
    rows = datasets.load_dataset("json", data_files=str(tmp_path / "out.jsonl"))["train"]
    for row, item in zip(rows, attempts, strict=True):
        ids = prompt_tokenizer.hf_tokenizer.apply_chat_template(row["messages"])["input_ids"]
        assert ids == item.prompt_ids + item.output_ids


def test_messages_and_parquet_keep_the_history(create_run, create_answer, tmp_path):
    rank = {"role": "system", "content": "End with 'Answer: X'."}
    attempts = [create_answer(0), create_answer(1, history=[Message(**rank)], omit_instruction=True)]
    run_directory = create_run(attempts, system_prompt=rank["content"])
    export_run(run_directory, "messages", tmp_path / "out.jsonl")
    messages = read_jsonl(tmp_path / "out.jsonl")[1]["messages"]
    assert messages[:2] == [rank, {"role": "user", "content": "What is 1 + 1?"}]
    export_run(run_directory, "parquet", tmp_path / "parquet")
    assert list(datasets.load_dataset(str(tmp_path / "parquet"))["train"]["history"]) == [[], [rank]]


def test_dparallel_rows_tokenize_to_the_decoded_ids(create_run, create_answer, prompt_tokenizer, tmp_path):
    attempts = [create_answer(0), create_answer(1), create_answer(2, question="<|mask|>")]
    assert export_run(create_run(attempts), "dparallel", tmp_path / "out.jsonl").rows == 2
    rows = datasets.load_dataset("json", data_files=str(tmp_path / "out.jsonl"))["train"]
    for row, expected in zip(rows, attempts[:2], strict=True):
        ids = prompt_tokenizer.tokenize([row["question"] + row["llm_response"]])[0]
        assert ids == expected.prompt_ids + expected.output_ids[:-1]


@pytest.mark.parametrize(("format", "row_count"), [("messages", 1), ("dparallel", 1), ("tracerl", 2)])
def test_repeated_text_is_written_once_without_a_step_map(
    create_run, create_answer, tmp_path, format, row_count
):
    first = create_answer(0)
    reordered = create_answer(0, sample=1, step_map=first.step_map[::-1])
    assert export_run(create_run([first, reordered], samples=2), format, tmp_path / "out").rows == row_count


def test_parquet_holds_every_value_of_every_attempt(create_run, create_answer, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "SHARD_BYTES", 3000)
    monkeypatch.setattr("d3gen.export.arrow_schema.BATCH_BYTES", 1500)
    attempts = [
        create_attempt(0, "too_long", **EMPTY_OUTPUT, gt_answer=None, extra={"level": None}),
        create_answer(1, id="007", gt_answer="1.50", edits=[[3, 0, 9, 8]], extra={"level": 2**53 + 1}),
        *(create_answer(idx, extra={"level": [f"é{idx}"]}) for idx in range(2, 8)),
    ]
    export_run(create_run(attempts), "parquet", tmp_path / "out", include_failed=True)
    assert len(list((tmp_path / "out" / "data").iterdir())) > 1
    rows = list(datasets.load_dataset(str(tmp_path / "out"))["train"])
    assert [row.pop("pass_rate") for row in rows] == [None] + [1.0] * 7
    assert rows == msgspec.to_builtins(attempts)


def test_card_gives_teacher_settings_yield_and_energy(create_run, create_answer, tmp_path, monkeypatch):
    attempts = [
        create_answer(0),
        create_answer(1, "wrong"),
        create_answer(1, attempt=1),
        create_answer(2, "wrong"),
    ]
    run = create_run(
        attempts, model="/home/ada/teachers/mini", data="openai/gsm8k", instruction="Go.\n```\n# {x}"
    )
    export_run(run, "parquet", tmp_path / "unmeasured")
    assert "energy was not measured" in (tmp_path / "unmeasured" / "README.md").read_text()

    monkeypatch.setattr("d3gen.run.metrics.summary.read_energy", lambda _: Energy(energy_j=7200, kwh=0.002))
    export_run(run, "parquet", tmp_path / "out")
    card = DatasetCard.load(tmp_path / "out" / "README.md")
    assert card.data.configs[0]["data_files"] == [{"split": "train", "path": "data/train-*.parquet"}]
    for fact in (
        "model: mini", "data: openai/gsm8k", "threshold: 0.95", "for 2 of 3 problems. The run was unfinished",
        "| 1 | 0 | 3 | 1 | 33.3% |", "0.002 kWh", "3,600.0 J per kept",
    ):  # fmt: skip
        assert fact in card.text
    assert "/home/ada" not in card.text
    assert "\n```" not in card.text


@pytest.mark.parametrize("format", ["d3llm", "tracerl", "messages", "dparallel", "parquet"])
def test_include_flags_select_attempts(create_run, create_answer, tmp_path, format):
    attempts = [create_answer(0, "wrong"), create_answer(0, attempt=1), create_answer(1, "unverified")]
    run = create_run([*attempts, create_attempt(2, "too_long", **EMPTY_OUTPUT)])
    assert export_run(run, format, tmp_path / "kept").rows == 1
    assert export_run(run, format, tmp_path / "unverified", include_unverified=True).rows == 2
    unfiltered = export_run(run, format, tmp_path / "all", include_failed=True)
    expected = (4, {}) if format == "parquet" else (3, {"no answer was decoded (too_long)": 1})
    assert (unfiltered.rows, unfiltered.excluded) == expected


@pytest.mark.parametrize("format", ["d3llm", "tracerl"])
def test_formats_without_edits_reject_edited_runs(create_run, create_answer, tmp_path, format):
    run = create_run([create_answer(0), create_answer(1, edits=[[3, 0, 9, 8]])])
    with pytest.raises(InputError, match=r"edited tokens later, first in problem 1\. Export to parquet"):
        export_run(run, format, tmp_path / "exports" / "out")
    assert not list((tmp_path / "exports").iterdir())
    assert export_run(run, "messages", tmp_path / "out.jsonl").rows == 2
