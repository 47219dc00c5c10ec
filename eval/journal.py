"""Finished batches of a comparison, saved as they come so that it can be resumed."""

import io
import json
import re
import warnings
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from bed_envs.core.state import Problem
from bed_envs.support.errors import BedError
from bed_envs.support.files import from_json, holds_files, read_bytes, to_json, write_atomically
from bed_eval.identity import SEEDED, Facts, digest, facts
from bed_eval.playing import Curves
from bed_eval.stored import check_replaceable

KIND, VERSION = "bed-envs comparison journal", 2
_BATCH = re.compile(r"[0-9a-f]{24}-\d+\.npz")


class Journal:
    """The `batches` folder of a comparison's output. With no folder it keeps nothing."""

    def __init__(self, out: Path | None, settings: dict[str, Any], resume: bool, overwrite: bool) -> None:
        self.folder = None if out is None else out / "batches"
        if out is None or self.folder is None:
            return
        record, text = self.folder / "settings.json", to_json(KIND, VERSION, settings)
        resuming = resume and record.exists()
        if not (resuming or overwrite) and holds_files(out):
            raise BedError(f"{out} is not empty. Choose a new folder, or pass --resume or --overwrite.")
        check_replaceable(out, ["utility", "calibration"])
        if resuming:
            before, now = from_json(read_bytes(record), KIND, VERSION, record), json.loads(text)
            if changed := [name for name in settings if before.get(name) != now[name]]:
                raise BedError(
                    f"{out} was run with {changed[0]}={before.get(changed[0])}. Repeat that, or use a new folder."
                )
        elif record.exists():
            if KIND.encode() not in read_bytes(record):
                raise BedError(f"{record} is not from a comparison, and would be lost. Choose another folder.")
            for path in self.folder.iterdir():
                if _BATCH.fullmatch(path.name):
                    path.unlink()
        write_atomically(record, text)

    def read(self, key: str, player: Facts | None = None) -> Curves | None:
        """A saved batch, or None if it must be played again: it is missing, damaged, or not from this `player`."""
        if self.folder is None:
            return None
        damage = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
        with suppress(*damage), np.load(self.folder / f"{key}.npz") as saved:
            curves = {name: saved[name] for name in saved if name != "player"}
            return curves if player is None or _same(player, **json.loads(saved["player"].tobytes())) else None
        return None

    def write(self, key: str, curves: Curves, before: Facts | None = None, after: Facts | None = None) -> None:
        """Save a batch, with the facts of its player `before` it played at all. What differs `after` is its state."""
        if self.folder is not None:
            before, after, buffer = before or {}, after or {}, io.BytesIO()
            state = sorted(path for path in before | after if before.get(path) != after.get(path))
            player = np.frombuffer(json.dumps({"before": before, "state": state}).encode(), np.uint8)
            arrays: dict[str, Any] = curves | {"player": player}
            np.savez_compressed(buffer, **arrays)
            write_atomically(self.folder / f"{key}.npz", buffer.getvalue())


def _same(player: Facts, before: Facts, state: list[str]) -> bool:
    different = {path for path in player | before if player.get(path) != before.get(path)}
    if different - set(state) or any(path.endswith(SEEDED) for path in different):
        return False
    if different:
        warnings.warn(
            f"{min(different)} is not what it was. It changes in play, so it counts as state and not as an option, and "
            "the saved batches are kept. To play them again, overwrite the results.",
            stacklevel=2,
        )
    return True


def fingerprint(name: str, agent: Any, predictor: Any, problem: Problem) -> str:
    """A digest of the name, the problems and any weights, under which a batch is saved."""
    inner = getattr(agent, "agent", agent)
    owners = [inner, getattr(inner, "policy", None), *(getattr(each, "network", None) for each in (inner, predictor))]
    weights = [weight for owner in owners if isinstance(owner, nn.Module) for weight in owner.parameters()]
    return digest(facts(name=name, weights=weights, state=vars(problem.state), truth=vars(problem.truth)))
