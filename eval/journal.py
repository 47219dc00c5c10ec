"""Finished batches of a comparison, saved as they come so that it can be resumed."""

import io
import json
import shutil
import zipfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from bed_envs.errors import BedError
from bed_envs.files import LOCK, from_json, read_bytes, to_json, write_atomically
from bed_eval.playing import Curves

KIND, VERSION = "bed-envs comparison journal", 1


class Journal:
    """The `batches` folder of a comparison's output. With no folder it keeps nothing."""

    def __init__(self, out: Path | None, settings: dict[str, Any], resume: bool, overwrite: bool) -> None:
        self.folder = None if out is None else out / "batches"
        if out is None or self.folder is None:
            return
        record, text = self.folder / "settings.json", to_json(KIND, VERSION, settings)
        if resume and record.exists():
            before, now = from_json(read_bytes(record), KIND, VERSION, record), json.loads(text)
            if changed := [name for name in settings if before.get(name) != now[name]]:
                raise BedError(
                    f"{out} was run with {changed[0]}={before.get(changed[0])}. Repeat that, or use a new folder."
                )
            return
        if not overwrite and any(path.name != LOCK for path in out.iterdir()):
            raise BedError(f"{out} is not empty. Choose a new folder, or pass --resume or --overwrite.")
        if record.exists():
            shutil.rmtree(self.folder)
        write_atomically(record, text)

    def read(self, agent: str, start: int) -> Curves | None:
        """A saved batch, or None if it is missing or damaged and must be played again."""
        if self.folder is not None:
            with (
                suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
                np.load(self.folder / _name(agent, start)) as saved,
            ):
                return dict(saved)
        return None

    def write(self, agent: str, start: int, curves: Curves) -> None:
        """Save a batch."""
        if self.folder is not None:
            buffer = io.BytesIO()
            np.savez_compressed(buffer, allow_pickle=False, **curves)
            write_atomically(self.folder / _name(agent, start), buffer.getvalue())


def _name(agent: str, start: int) -> str:
    return f"{sha256(agent.encode()).hexdigest()[:12]}-{start}.npz"
