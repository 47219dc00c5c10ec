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
from torch import nn

from bed_envs.core.state import Problem
from bed_envs.predictors.gp.model import stock_gp
from bed_envs.support.errors import BedError
from bed_envs.support.files import LOCK, from_json, read_bytes, to_json, write_atomically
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

    def read(self, key: str) -> Curves | None:
        """A saved batch, or None if it is missing or damaged and must be played again."""
        if self.folder is not None:
            with (
                suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
                np.load(self.folder / f"{key}.npz") as saved,
            ):
                return dict(saved)
        return None

    def write(self, key: str, curves: Curves) -> None:
        """Save a batch."""
        if self.folder is not None:
            buffer = io.BytesIO()
            np.savez_compressed(buffer, allow_pickle=False, **curves)
            write_atomically(self.folder / f"{key}.npz", buffer.getvalue())


def fingerprint(name: str, agent: Any, predictor: Any, problem: Problem) -> str:
    """A digest that changes with the problems and with any weights, so a stale batch is never reused."""
    digest = sha256(f"{name} {stock_gp(predictor) or type(predictor).__name__}".encode())
    inner = getattr(agent, "agent", agent)
    owners = [inner, getattr(inner, "policy", None), *(getattr(each, "network", None) for each in (inner, predictor))]
    weights = [weight for owner in owners if isinstance(owner, nn.Module) for weight in owner.parameters()]
    for tensor in [*weights, *vars(problem.state).values(), *vars(problem.truth).values()]:
        digest.update(tensor.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
