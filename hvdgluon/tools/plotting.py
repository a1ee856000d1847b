"""Figures that need no screen, and leave a notebook's matplotlib settings alone."""

import io
from contextlib import AbstractContextManager

import matplotlib as mpl
from matplotlib.figure import Figure

_STYLE = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "axes.titleweight": "bold",
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "svg.hashsalt": "hvdgluon",
    "text.parse_math": False,  # names are text, whatever signs they hold
    "text.usetex": False,
}


def style() -> AbstractContextManager[None]:
    """Build and save a figure inside it."""
    return mpl.rc_context(_STYLE)


def as_svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
