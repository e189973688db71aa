"""What `Run` returns to a notebook: tables, and trajectories as HTML."""

import io
import secrets
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa
from rich.console import Console

from d3gen.config import load_settings
from d3gen.export.arrow_schema import RecordTable
from d3gen.records import Attempt
from d3gen.report.terminal import render_trajectory
from d3gen.report.tokens import TokenDecoder
from d3gen.run.reading import Run
from d3gen.run.selection import SelectionSettings, select_entries
from d3gen.utils.formatting import print_message

if TYPE_CHECKING:
    import datasets
    import pandas


class RunViews:
    def __init__(self, run: Run) -> None:
        self._run = run

    def build_table(
        self, include_failed: bool = False, include_unverified: bool = False, **selection: Any
    ) -> pa.Table:
        settings = load_settings(None, selection, SelectionSettings)
        entries, _ = select_entries(
            self._run, settings, include_failed=include_failed, include_unverified=include_unverified
        )
        table = RecordTable(self._run)
        return pa.Table.from_batches(table.read_batches(entries), table.schema)

    def build_dataset(self, **options: Any) -> "datasets.Dataset":
        import datasets

        # Without a fingerprint, `datasets` would pickle and hash the whole table.
        return datasets.Dataset(self.build_table(**options), fingerprint=secrets.token_hex(8))

    def build_data_frame(self, **options: Any) -> "pandas.DataFrame":
        table = self.build_table(**options)
        frame = table.to_pandas()
        for name in (field.name for field in table.schema if field.type == pa.json_()):
            frame[name] = [text and msgspec.json.decode(text) for text in table[name].to_pylist()]
        return frame

    def render_html(self, attempt: Attempt) -> str:
        """What `d3gen show` prints. rich escapes the text, and notebooks apply no MathJax inside `pre`."""
        console = Console(file=io.StringIO(), record=True, soft_wrap=True, force_jupyter=False)
        console.print(render_trajectory(attempt, self._decoder.decode_tokens(attempt), attempt.steps, []))
        return console.export_html(
            code_format='<pre style="white-space:pre-wrap">{code}</pre>', inline_styles=True
        )

    @cached_property
    def _decoder(self) -> TokenDecoder:
        decoder = TokenDecoder(self._run.manifest)
        if decoder.warning:
            print_message(decoder.warning)
        return decoder
