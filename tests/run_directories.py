"""Run directories written directly, for tests of what reads them."""

from d3gen.config import Settings
from d3gen.records import Attempt
from d3gen.run.storage.layout import PARTS_DIRECTORY
from d3gen.run.storage.manifest import Identity, Input, Launch, Manifest
from d3gen.run.storage.parts import JsonlWriter


def create_attempt(idx, reason="correct", attempt=0, sample=0, **fields):
    defaults = {
        "id": str(idx),
        "temperature": attempt / 10,
        "question": f"What is {idx} + 1?",
        "gt_answer": str(idx + 1),
        "prompt_ids": [5, 6, 7],
        "output_ids": [10, 11, 12, 2],
        "step_map": [0, 1, 1, 0],
        "confidence": [0.99, 0.5, 0.97, 0.98],
        "edits": [],
        "steps": 2,
        "finish": "length" if reason == "truncated" else "eos",
        "gen_length": 64,
        "generated_text": rf"\boxed{{{idx + 1}}}",
        "llm_answer": str(idx + 1),
        "tail_ids": [2],
        "tail_step_map": [0],
        "tail_confidence": [0.99],
    }
    verdict = {"reason": reason, "is_correct": reason == "correct"}
    return Attempt(idx=idx, sample=sample, attempt=attempt, **defaults | verdict | fields)


def write_part(directory, name, attempts):
    writer = JsonlWriter(directory / PARTS_DIRECTORY / name)
    for record in attempts:
        writer.append(record)
    writer.close()
    return writer.path


def create_manifest(rows, **settings):
    resolved = {"model": "demo", "data": "demo", "block_length": 8, "steps": 8, "gen_length": 64}
    resolved |= {"threshold": 0.95, "mask_id": 1, "eos_ids": [2]}
    return Manifest(
        family="llada2",
        settings=Settings(**resolved | settings).model_dump(mode="json"),
        identity=Identity("model", "tokenizer", "data"),
        input=Input(rows=rows),
        launches=[Launch(number=1, token="0", command="generate", started=0, workers=1, versions={})],
    )


def write_run(directory, attempts, rows=None, **settings):
    """A run of one part. `rows` defaults to as many as the attempts cover."""
    if rows is None:
        attempts = list(attempts)
        rows = 1 + max(record.idx for record in attempts)
    directory.mkdir(parents=True, exist_ok=True)
    create_manifest(rows, **settings).write(directory)
    write_part(directory, "0001-0-000.jsonl", attempts)
    return directory
