"""The published PFNs4BO, with probability of improvement."""

import gzip
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor

from bed_agents.core.agent import PoolAgent, Unsupported
from bed_agents.core.needs import POOL, RANKING
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError, MissingFile, check_flag, require


def in_unit_cube(state: State) -> State:
    """The state with each column scaled to the pool's range, which is how both networks were trained."""
    low, high = state.candidates.amin(1, keepdim=True), state.candidates.amax(1, keepdim=True)
    span = torch.where(high > low, high - low, 1.0)
    return replace(state, candidates=(state.candidates - low) / span, history_x=(state.history_x - low) / span)


class PFNs4BO(PoolAgent):
    """PFNs4BO (Mueller, Feurer, Hollmann and Hutter, 2023) through BoTorch's community `PFNModel`.

    `path` is a pickled model or a checkpoint of the `pfns` package; `download=True` fetches the published model for
    HPO-B instead. Loading a pickle runs its code, so use only a file that you trust.
    """

    needs = (POOL, RANKING)

    def __init__(self, task: Brief, path: str | None = None, download: bool = False) -> None:
        if path is None and not check_flag("download", download):
            raise Unsupported(
                "pfns4bo needs weights, which are a pickle and can run code. Give a file that you trust, as in "
                "pfns4bo:path=FILE, or agree to fetch the published ones with pfns4bo:download=true."
            )
        require("pfns", extra="pfn")
        if path is not None and not Path(path).is_file():
            raise MissingFile(f"{path} is not a file. Give the path of a PFN's weights.")
        try:
            self.model = self._load(path)
        except Exception as error:  # unpickling and downloading can raise anything
            advice = "The published pickles need the pfns4bo package too." if isinstance(error, ImportError) else ""
            raise BedError(f"Can't load the PFN from {path or 'its download address'}: {error!r}. {advice}") from error

    def score(self, state: State) -> Tensor:
        """The probability `(B, N)` of beating the best result; equal scores while there is none."""
        from botorch_community.models.prior_fitted_network import PFNModel

        unit, (shift, scale) = in_unit_cube(state), state.outcome_scale()
        scores = torch.zeros_like(state.candidates[..., 0])
        for index, mask in enumerate(state.history_mask):
            if mask.any():
                y = ((state.history_y - shift) / scale)[index, mask, None]
                model = PFNModel(
                    unit.history_x[index, mask], y, self.model, batch_first=getattr(self.model, "batch_first", False)
                )
                # A posterior is a histogram, so this sums the share of each bar that lies above the best result.
                above = ((model.borders[1:] - y.max()) / model.borders.diff()).clamp(0, 1)
                bars = [model.posterior(part).probabilities for part in unit.candidates[index].split(512)]
                scores[index] = torch.cat(bars) @ above
        return scores

    @staticmethod
    def _load(path: str | None) -> Any:
        from botorch_community.models.prior_fitted_network import PFNModel
        from botorch_community.models.utils.prior_fitted_network import ModelPaths, download_model

        if path is None:
            return download_model(ModelPaths.pfns4bo_bnn, cache_dir=str(user_cache_path("bed-envs")))
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
            content = torch.load(io.BytesIO(file.read()), map_location="cpu", weights_only=False)
        one = torch.zeros(1, 1)
        return PFNModel(one, one, content, load_training_checkpoint=isinstance(content, dict)).pfn
