"""Rendering of sections as one self-contained HTML page."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
from markupsafe import Markup

from d3gen.errors import InputError
from d3gen.report import charts
from d3gen.report.components import Section
from d3gen.run.storage.layout import MANIFEST_FILE
from d3gen.run.storage.output_paths import check_output_file
from d3gen.utils.atomic_io import open_atomic
from d3gen.utils.formatting import escape_controls, format_number, format_percent

DEFAULT_FILE_NAME = "report.html"
_SIGNATURE = b'<meta name="generator" content="d3gen report">'


def resolve_output_path(paths: Sequence[Path], output_path: Path | None) -> Path:
    """A page replaces an earlier report, or an HTML file that the user named, and nothing else."""
    page = output_path or (paths[0] if len(paths) == 1 and (paths[0] / MANIFEST_FILE).exists() else Path())
    if output_path is None or output_path.is_dir():
        page /= DEFAULT_FILE_NAME
    is_named_page = page == output_path and page.suffix == ".html"
    check_output_file(page, "a d3gen report", lambda existing: is_named_page or _is_report(existing))
    return page


def write_page(page: Path, sections: Sequence[Section]) -> None:
    html = render_page(sections).encode(errors="backslashreplace")  # a path need not be UTF-8
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(page) as file:
            file.write(html)
    except OSError as error:
        raise InputError(f"cannot write {page}: {error.strerror}; name another file with --to") from None


def _is_report(page: Path) -> bool:
    with page.open("rb") as file:
        return _SIGNATURE in file.read(1024)


def render_page(sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("d3gen.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
    )
    environment.filters |= {"percent": format_percent, "number": format_number, "svg": charts.render_svg}
    environment.tests["drawable"] = charts.has_data
    script = (files("d3gen.report") / "templates" / "player.js").read_text(encoding="utf-8")
    return environment.get_template("page.html").render(
        sections=sections,
        palette=charts.PALETTE_SIZE,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
