"""A TNDP's files: JSON and safetensors, in a folder or a zip archive. Nothing is pickled."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, from_json, read_bytes, to_json, write_atomically

KIND, VERSION = "bed-envs model", 1
CARD, WEIGHTS, OPTIMIZER = "model.json", "model.safetensors", "optimizer.safetensors"
Tensors = dict[str, Tensor]


def write_archive(path: PathLike, card: Mapping[str, Any], weights: Tensors, optimizer: Tensors) -> None:
    """Write everything that training needs to go on, as one file."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(CARD, to_json(KIND, VERSION, card))
        archive.writestr(WEIGHTS, _serialised(weights))
        archive.writestr(OPTIMIZER, _serialised(optimizer))
    write_atomically(path, buffer.getvalue())


def write_folder(folder: PathLike, card: Mapping[str, Any], weights: Tensors) -> None:
    """Write the weights and their card."""
    write_atomically(Path(folder, WEIGHTS), _serialised(weights))
    write_atomically(Path(folder, CARD), to_json(KIND, VERSION, card))


def read_card(folder: PathLike) -> dict[str, Any]:
    """The card of a model or run folder."""
    path = Path(folder, CARD)
    return from_json(read_bytes(path, "Give the folder that bed-train wrote."), KIND, VERSION, path)


def read(path: PathLike) -> tuple[dict[str, Any], Tensors, Tensors]:
    """The card, the weights and the optimiser's state (empty for a folder), on the CPU."""
    path = Path(path)
    try:
        if path.is_dir():
            return read_card(path), safetensors.torch.load(read_bytes(path / WEIGHTS)), {}
        source = path if path.is_file() else archive_path(path)
        with zipfile.ZipFile(io.BytesIO(read_bytes(source, "Give a run folder or a file from TNDP.save."))) as archive:
            weights, optimizer = (safetensors.torch.load(archive.read(name)) for name in (WEIGHTS, OPTIMIZER))
            return from_json(archive.read(CARD), KIND, VERSION, source), weights, optimizer
    except (SafetensorError, zipfile.BadZipFile, KeyError) as error:
        raise BedError(f"{path} is truncated, damaged or not a TNDP ({error}). Restore it or train again.") from error


def archive_path(path: PathLike) -> Path:
    """`path` with ".zip" at its end, as Stable-Baselines3 names its saves."""
    return Path(path) if str(path).endswith(".zip") else Path(f"{path}.zip")


def flatten(optimizer: torch.optim.Optimizer) -> Tensors:
    """An optimiser's state under names such as "3.exp_avg"."""
    state = optimizer.state_dict()["state"]
    return {f"{index}.{name}": value for index, values in state.items() for name, value in values.items()}


def restore(optimizer: torch.optim.Optimizer, tensors: Tensors) -> None:
    """Load what `flatten` gave."""
    state: dict[int, Tensors] = {}
    for key, value in tensors.items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _serialised(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: value.detach().cpu().contiguous() for name, value in tensors.items()})
