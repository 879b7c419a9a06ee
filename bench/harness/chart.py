"""Bars, in colours that read on a light page and a dark one, with no background of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_INK, _OURS, _OTHERS = "#777c85", "#2f81f7", "#9aa1ab"
_COLUMNS = 2
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "treadle", "font.size": 10, "text.color": _INK}


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    values: Mapping[str, float]  # the first is ours


def draw(panels: Sequence[Panel], caption: str, path: Path) -> None:
    """The caption takes the place of one more panel."""
    rows = len(panels) // _COLUMNS + 1
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 1.75 * rows), layout="constrained")
        figure.get_layout_engine().set(hspace=0.12, wspace=0.06)
        places = list(figure.subplots(rows, _COLUMNS, squeeze=False).flat)
        for axes in places:
            axes.set_frame_on(False)
            axes.set(xticks=[], yticks=[])
        for axes, panel in zip(places, panels, strict=False):
            names, values = list(panel.values), list(panel.values.values())
            colours = [_OURS, *[_OTHERS] * (len(names) - 1)]
            bars = axes.barh(range(len(names)), values, height=0.68, color=colours)
            axes.bar_label(bars, [figure_of(value) for value in values], padding=4)
            axes.set_yticks(range(len(names)), names, color=_INK)
            axes.tick_params(length=0)
            axes.set(xlim=(0, 1.15 * max(values)), ylim=(len(names) - 0.5, -0.5))
            axes.set_title(f"{panel.title}\n", loc="left", size=11, weight="bold", y=0.98)
            axes.text(0, 1.04, panel.unit, transform=axes.transAxes, size=9)
        places[len(panels)].text(0, 1, caption, size=9, va="top", linespacing=1.5)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def figure_of(value: float) -> str:
    """Three digits, or all that are before the point."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
