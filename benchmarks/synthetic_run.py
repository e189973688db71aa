"""A run directory with lines of real size, and an hour of eight GPUs' power samples for each million of them.

    python benchmarks/synthetic_run.py DIRECTORY ATTEMPTS

As in a real LLaDA2.0-mini run, 76% of first attempts are correct, with about 145 tokens; the rest, and
their retries, have about 490. Token ids have up to six digits and confidences eight.
"""

import random
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec

from d3gen.config import Settings
from d3gen.models.locate import DEMO_TEACHER
from d3gen.power.samples import RATE_HZ, Header, Sample
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.records import Attempt
from d3gen.run.storage.manifest import Identity, Input, Manifest

WORKERS = 8


def create_template(rng, correct):
    count = max(8, round(rng.gauss(145, 40) if correct else rng.gauss(490, 150)))
    answer = "42" if correct else str(rng.randrange(43, 1000))

    def sample_ids(length):
        return [int(157184 ** rng.uniform(0.25, 1)) for _ in range(length)]

    return Attempt(
        id="", idx=0, sample=0, attempt=0, temperature=0.0, question="word " * 50, gt_answer="42",
        prompt_ids=sample_ids(100), output_ids=sample_ids(count),
        step_map=[position * 2 // 5 for position in range(count)],
        confidence=[round(rng.random(), 8) for _ in range(count)], edits=[], steps=count * 2 // 5,
        finish="eos", gen_length=1024, generated_text="abc " * (count * 3 // 4) + rf"\boxed{{{answer}}}",
        llm_answer=answer, is_correct=correct, reason="correct" if correct else "wrong",
        tail_ids=sample_ids(16), tail_step_map=[count] * 16, tail_confidence=[0.98765432] * 16,
    )  # fmt: skip


def write_parts(directory, attempts):
    rng = random.Random(0)
    templates = {correct: [create_template(rng, correct) for _ in range(200)] for correct in (True, False)}
    directory.mkdir(parents=True)
    with ExitStack() as stack:
        paths = [directory / f"0001-0-{rank:03d}.jsonl" for rank in range(WORKERS)]
        parts = [stack.enter_context(path.open("wb")) for path in paths]
        rows = written = 0
        while written < attempts:
            part = rng.choice(parts)
            for attempt, accuracy in enumerate((0.756, 0.047)):
                record = rng.choice(templates[rng.random() < accuracy])
                record.id, record.idx, record.attempt = str(rows), rows, attempt
                part.write(msgspec.json.encode(record) + b"\n")
                written += 1
                if record.is_correct:
                    break
            rows += 1
    return rows


def write_power(directory, seconds):
    rng = random.Random(0)
    directory.mkdir()
    for rank in range(WORKERS):
        lines, joules = [Header([f"GPU-{rank}"])], 0
        for tick in range(seconds * RATE_HZ):
            watts = round(rng.gauss(350, 20), 3)
            joules = round(joules + watts / RATE_HZ, 3)
            lines.append(Sample(1.8e9 + tick / RATE_HZ, [watts], [joules]))
        (directory / f"0001-0-{rank:03d}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(lines))


def write_run(directory, attempts):
    rows = write_parts(directory / "parts", attempts)
    write_power(directory / "power", seconds=1 + attempts * 3600 // 1_000_000)
    settings = Settings(model="demo", data="none", mask_id=1, eos_ids=[0]).model_dump(mode="json")
    identity = Identity("", PromptTokenizer(DEMO_TEACHER).compute_digest(), "")
    Manifest(family="llada2", settings=settings, identity=identity, input=Input(rows=rows)).write(directory)


if __name__ == "__main__":
    write_run(Path(sys.argv[1]), int(sys.argv[2]))
