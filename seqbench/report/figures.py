"""Making and saving matplotlib figures, with no display and no global state."""

import base64
import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from seqbench.core.errors import BadInput
from seqbench.core.files import atomic, refuse_to_replace

_FORMATS = (".png", ".svg", ".pdf")


def new_figure(width: float, height: float, dpi: int = 110) -> Figure:
    return Figure(figsize=(width, height), layout="constrained", dpi=dpi)


def log_axis(axes: Axes, base: int = 2) -> None:
    """A logarithmic x axis with plain numbers, for what is already drawn."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.3, high * 1.3)
    axes.xaxis.set_major_locator(LogLocator(base=base, numticks=6))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x >= 1000 else f"{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", metadata={"Software": None})
    return picture.getvalue()


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def check_picture_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise BadInput(f"{path} must end in one of {', '.join(_FORMATS)}, such as {path.stem or 'picture'}.png")
    refuse_to_replace(path, overwrite)


def save_figure(figure: Figure, path: Path) -> None:
    with atomic(path) as temporary:
        figure.savefig(temporary, format=path.suffix.lower()[1:])
