"""What every format's writer reads: the attempts to export, less those that the format cannot represent."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from d3gen.errors import InputError
from d3gen.records import Attempt
from d3gen.run.reading import Run
from d3gen.run.selection import SelectionSettings, select_entries


class ExportSource:
    def __init__(
        self, run: Run, settings: SelectionSettings, include_failed: bool, include_unverified: bool
    ) -> None:
        self.run, self.settings, self._include_failed = run, settings, include_failed
        self.entries, self.unselected = select_entries(
            run, settings, include_failed=include_failed, include_unverified=include_unverified
        )
        self.excluded: Counter[str] = Counter()  # of `entries`, by cause

    @property
    def row_count(self) -> int:
        return len(self.entries) - self.excluded.total()

    def read_answers(self) -> Iterator[Attempt]:
        for attempt in self.run.read_records(self.entries):
            if attempt.finish in ("eos", "length") and attempt.output_ids:
                yield attempt
            else:
                self.excluded[f"no answer was decoded ({attempt.finish})"] += 1

    def read_distinct_answers(self) -> Iterator[Attempt]:
        """For formats without a step map, where two orders of one text would be identical rows."""
        for _, attempts in groupby(self.read_answers(), attrgetter("idx")):
            texts = set()
            for attempt in attempts:
                if attempt.generated_text in texts and not self._include_failed:
                    self.excluded["another sample of the problem has the same text"] += 1
                else:
                    texts.add(attempt.generated_text)
                    yield attempt

    def read_unedited_answers(self, format_name: str) -> Iterator[Attempt]:
        """Raises at the first edit: excluding only edited rows would bias the rest towards easy problems."""
        for attempt in self.read_answers():
            if attempt.edits:
                raise InputError(
                    f"the {format_name} format takes a token as final once unmasked, but the teacher "
                    f"edited tokens later, first in problem {attempt.id}. Export to parquet, which keeps "
                    "the edits, or to messages, or generate without --editing-threshold"
                )
            yield attempt
