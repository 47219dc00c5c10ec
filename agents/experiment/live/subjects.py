"""Reading the covariates of a live study's subjects, one or a batch."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bed_agents.experiment.live.codec import Codec, as_numbers
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.support.errors import BedError


class Subject(NamedTuple):
    """One subject's covariates."""

    covariates: Any  # in the task's own spelling: a number, or several by name
    values: tuple[float, ...]
    encoded: Tensor  # (V,), as a `State` holds them


def read_subject(codec: Codec, covariates: Any) -> Subject | None:
    """The subject whom a user describes; None on a task without covariates. A record may have other fields too."""
    names = codec.covariate_columns
    if not _are_needed(codec, covariates):
        return None
    if isinstance(covariates, Mapping | pd.Series | pd.DataFrame):
        if missing := [name for name in names if name not in map(str, covariates.keys())]:
            raise BedError(f"the covariate {missing[0]!r} is missing. This task needs {names}.")
        covariates = [np.ravel(cells) for name in names for key, cells in covariates.items() if str(key) == name]
    values = as_numbers("covariate" if len(names) == 1 else "set of covariates", covariates, names)
    if abs(values).max() > MAX_MAGNITUDE:
        raise BedError(f"the covariates {values.tolist()} are above the limit of 1e15. Use larger units.")
    spelled = values.item() if len(names) == 1 else dict(zip(names, values.tolist(), strict=True))
    return Subject(spelled, tuple(values.tolist()), codec.vocabulary.encode_covariates(torch.tensor(values)))


def read_subjects(codec: Codec, covariates: Any, count: int) -> list[Subject] | None:
    """The `count` subjects of a batch, from a list, a table or columns by name; None on a task without covariates."""
    if not _are_needed(codec, covariates):
        return None
    records = _records(covariates, len(codec.covariate_columns), count)
    if len(records) != count:
        raise BedError(f"A batch of {count} needs the covariates of {count} subjects, and has those of {len(records)}.")
    subjects = []
    for place, record in enumerate(records):
        try:
            subjects.append(read_subject(codec, record))
        except BedError as error:
            raise BedError(f"Subject {place} of the batch: {error}") from error
    return [subject for subject in subjects if subject is not None]


def _are_needed(codec: Codec, covariates: Any) -> bool:
    """Whether the task has covariates. They must be given if it has, and only then."""
    names = codec.covariate_columns
    if names and covariates is None:
        raise BedError(f"the subject's covariates are missing. Give {names} as covariates=.")
    if not names and covariates is not None:
        raise BedError(f"{codec.task.env_id} has no covariates. A ModelTask takes them as covariates=.")
    return bool(names)


def _records(covariates: Any, width: int, count: int) -> list[Any]:
    """Each subject's part of a batch's `covariates`. A batch of one may have just that subject's."""
    if isinstance(covariates, Mapping):
        try:
            covariates = pd.DataFrame({name: np.atleast_1d(cells) for name, cells in covariates.items()})
        except ValueError as error:
            raise BedError(f"Each covariate needs a value for every subject, unlike in {covariates!r:.200}.") from error
    if isinstance(covariates, pd.DataFrame):
        return covariates.to_dict("records")
    if isinstance(covariates, pd.Series) and count == 1 and covariates.index.inferred_type == "string":
        return [covariates]
    if not isinstance(covariates, Sized) or isinstance(covariates, str) or getattr(covariates, "ndim", 1) == 0:
        return [covariates]
    records = list(covariates)  # type: ignore[call-overload]
    is_one_row = count == 1 and len(records) == width > 1 and not any(map(np.ndim, records))
    return [records] if is_one_row and not isinstance(records[0], Mapping) else records
