"""The formats that hold text, which the trainer tokenizes again."""

from itertools import batched
from typing import Any, BinaryIO

import msgspec

from d3gen.export.formats import ExportSource
from d3gen.problems.tokenizer import PromptTokenizer, build_messages
from d3gen.records import Attempt

BATCH_SIZE = 256
_MISMATCH = "the {} tokenizes to other ids than were decoded"


def write_messages(source: ExportSource, file: BinaryIO) -> None:
    for attempt in source.read_distinct_answers():
        prompt = build_messages(attempt, source.run.manifest.settings["instruction"])
        _write_line(
            file, attempt, messages=[*prompt, {"role": "assistant", "content": attempt.generated_text}]
        )


def write_dparallel(source: ExportSource, file: BinaryIO, tokenizer: PromptTokenizer) -> None:
    """The trainer concatenates the two texts, appends its own EOS token and applies no chat template."""
    for attempt in source.read_distinct_answers():
        if tokenizer.contains_control_token(attempt):
            source.excluded[_MISMATCH.format("prompt")] += 1
        else:
            prompt = tokenizer.decode(attempt.prompt_ids, special=True)
            _write_line(file, attempt, question=prompt, llm_response=attempt.generated_text)


def write_tracerl(source: ExportSource, file: BinaryIO, tokenizer: PromptTokenizer) -> None:
    """One JSON array. The trainer silently truncates or pads a step map that does not match its tokens."""
    separator = b"[\n"
    for batch in batched(source.read_unedited_answers("tracerl"), BATCH_SIZE):
        responses = tokenizer.decode_losslessly([attempt.output_ids for attempt in batch])
        for attempt, response in zip(batch, responses, strict=True):
            if response is None or tokenizer.contains_control_token(attempt):
                source.excluded[_MISMATCH.format("response" if response is None else "prompt")] += 1
                continue
            row = {
                "prompt": tokenizer.decode(attempt.prompt_ids, special=True),
                "response": response,
                "step_map": [step + 1 for step in attempt.step_map],
                "reward": None if attempt.reason == "unverified" else float(attempt.is_correct),
            }
            file.write(separator + msgspec.json.encode(row))
            separator = b",\n"
    file.write(b"\n]\n")


def _write_line(file: BinaryIO, attempt: Attempt, **columns: Any) -> None:
    row = columns | {"id": attempt.id, "is_correct": attempt.is_correct, "reason": attempt.reason}
    file.write(msgspec.json.encode(row) + b"\n")
