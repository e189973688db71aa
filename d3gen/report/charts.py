"""Charts as inline SVG whose colours are the page's CSS variables, so that they follow its theme."""

import io

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from d3gen.report.components import Chart, Series

MAX_POINTS = 400  # of one line; a chart is about as many pixels wide
PALETTE_SIZE = 8  # page.css defines --series-0 and on

# matplotlib takes no CSS variables: these placeholder colours are replaced in the SVG.
_TEXT_COLOR, _GRID_COLOR = "#0000a0", "#0000a1"
_SERIES_COLORS = [f"#0000b{index}" for index in range(PALETTE_SIZE)]
_VARIABLES = {_TEXT_COLOR: "muted", _GRID_COLOR: "line"} | {
    color: f"series-{index}" for index, color in enumerate(_SERIES_COLORS)
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "d3gen",
    "font.size": 9,
    "axes.edgecolor": _GRID_COLOR,
    "axes.labelcolor": _TEXT_COLOR,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _GRID_COLOR,
    **{f"axes.spines.{side}": False for side in ("top", "left", "right")},
    **{f"{axis}tick.color": _TEXT_COLOR for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 5 for axis in "xy"},
}


def render_svg(chart: Chart, wide: bool = False) -> Markup:
    """No name goes into the SVG: the page writes the title and the legend, as text."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # whatever the user's matplotlibrc says
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        figure = Figure(figsize=(10.5 if wide else 5, 2.6), layout="constrained")
        axes = figure.add_subplot(xlabel=chart.x_label)
        for index, series in enumerate(chart.series):
            _draw_series(axes, series, _SERIES_COLORS[index % PALETTE_SIZE])
        if chart.mark_x is not None:
            axes.axvline(chart.mark_x, color=_TEXT_COLOR, linewidth=0.8, linestyle=":")
        _configure_axes(axes, chart)
        text = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    markup = text.getvalue()
    for color, variable in _VARIABLES.items():
        markup = markup.replace(color, f"var(--{variable})")
    return Markup(markup[markup.index("<svg") :])


def has_data(chart: Chart) -> bool:
    return any(np.isfinite(np.asarray(series.y, float)).any() for series in chart.series)


def _draw_series(axes: Axes, series: Series, color: str) -> None:
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    y = np.where(np.isfinite(y), y, np.nan)
    if np.isnan(y).all():
        return
    if series.style == "bins":
        axes.stairs(y, x, color=color, fill=True, alpha=0.22)
        axes.stairs(y, x, color=color, linewidth=1.3)
    elif len(x) > MAX_POINTS:
        # The mean of each group of points, in a band from its minimum to its maximum: spikes stay visible.
        starts = np.linspace(0, len(x), MAX_POINTS, endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(x))
        centers = np.add.reduceat(x, starts) / sizes
        minimum, maximum = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
        axes.fill_between(centers, minimum, maximum, color=color, alpha=0.22, linewidth=0)
        axes.plot(centers, np.add.reduceat(y, starts) / sizes, color=color, linewidth=1.3)
    else:
        marker = "o" if series.style == "points" or len(x) < 8 else ""
        axes.plot(x, y, color=color, linewidth=1.5, marker=marker, markersize=4)


def _configure_axes(axes: Axes, chart: Chart) -> None:
    x = np.unique(np.concatenate([np.asarray(series.x, float) for series in chart.series]))
    if chart.is_log2_x:
        axes.set_xscale("log", base=2)
        axes.set_xticks(x[:: 1 + len(x) // 10])
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=bool(np.ptp(x) >= 4)))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")
    if chart.from_zero:
        axes.set_ylim(0, axes.dataLim.y1 * 1.08 or 1)
