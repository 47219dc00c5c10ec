"""What all figures share: the colours, users' text, and saving."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from bed_envs.support.errors import check_choice
from bed_envs.support.files import write_atomically

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = np.array(["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"])


def escape_label(text: object) -> str:
    """A user's text, escaped so that matplotlib neither reads it as mathematics nor hides it from a legend."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def save_figure(figure: Any, path: Path, dpi: int = 150) -> None:
    """Write a figure atomically, in the format that its suffix names. Its layout is then fixed."""
    check_choice("figure format", path.suffix.lower(), [".png", ".pdf", ".svg"])
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=dpi)
    figure.set_layout_engine(None)  # so that another format needn't work it out again
    write_atomically(path, buffer.getvalue())
