"""A Matplotlib figure that shows itself in a notebook and treats names as plain text."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from carjax.report.tables import printable

SIZE = (4.6, 3.4)
LONGEST_LABEL = 34
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.fonttype": "none",  # The browser draws the text, so any alphabet shows.
    "svg.hashsalt": "carjax",
    "pdf.fonttype": 42,
}


class Plot(Figure):
    title = ""

    def rendered(self, format: str) -> bytes:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(content := io.BytesIO(), format=format, dpi=150)
        self.set_layout_engine("none")  # Layout is slow, so later formats reuse this one.
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.rendered("png")


@contextmanager
def plotting(title: str, size: tuple[float, float] = SIZE) -> Iterator[tuple[Plot, Axes]]:
    with matplotlib.rc_context(STYLE):
        plot = Plot(size, layout="constrained")
        plot.title = title
        plot.suptitle(
            textwrap.fill(printable(title), int(10 * size[0])), x=0.02, ha="left", weight="bold"
        )
        yield plot, plot.subplots()


def short(label: str) -> str:
    label = printable(label)
    return label if len(label) <= LONGEST_LABEL else f"{label[:20]}…{label[-13:]}"
