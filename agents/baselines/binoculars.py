"""BINOCULARS (Jiang, Chai, Gonzalez and Garnett, 2020): plan the best fixed batch, run one member, and plan again."""

from typing import Any

import torch
from torch import Tensor

from bed_agents.baselines.edug import EDUG
from bed_agents.planning.batches import best_batch
from bed_agents.planning.boxes import maximise
from bed_agents.planning.foresight import Offers, names_best_point
from bed_agents.planning.paths import narrowed, results_listed
from bed_agents.planning.planner import in_parts
from bed_envs.core.futures import Futures
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.predictors.gp.warped import Integrates
from bed_envs.support.errors import check_choice, check_int
from bed_envs.support.seeding import categorical

_WORK = 1e7  # numbers that the search touches for one design, unless a beam of one set needs more
_LISTED, _WIDEST = 256, 256  # combinations of results that are listed and not sampled; sets in the beam


class Binoculars(EDUG):
    """Plans `q` experiments, or as many as are left. With a price, it stops when no batch of up to `q` pays.

    Args:
        pick: "best" runs the member with the highest one-step gain, and "sample" draws in proportion to that gain.
        samples: the worlds on which a batch is valued, if its results are too many to list.
    """

    how_to_shrink = "Lower samples or q."
    _last: tuple[Tensor, Tensor] | None = None  # the history that was climbed from, and the batch

    def __init__(
        self,
        task: Brief,
        q: int = 4,
        pick: str = "best",
        samples: int | None = None,
        surrogate: str | None = None,
        particles: int | None = None,
        candidates: int | None = None,
        rounds: int | None = None,
    ) -> None:
        super().__init__(task, surrogate, particles, candidates, rounds)
        check_choice("pick", pick, ["best", "sample"])
        self.q, self.pick = check_int("q", q, 1, 64), pick
        is_smooth = names_best_point(task) or isinstance(task.predictor, Integrates)
        self.climbs = is_smooth and not (task.layout.charged or task.layout.restricted)
        self.samples = (128 if self.climbs else 32) if samples is None else check_int("samples", samples, 2, 65_536)

    def kind(self, state: State, probe: Futures | None = None) -> Tensor:
        """The size of the batch."""
        return state.steps_left.clamp(1, self.q)

    def footprint(self, state: State, probe: Futures) -> float:
        """The beam's part."""
        designs, beam, each, _ = self._sizes(state, probe, self.q)
        return super().footprint(state, probe) + beam * each * designs * probe.work / 2

    def choose(self, state: State) -> tuple[Offers, Tensor]:
        """One member of the best batch, and the batch's net gain."""
        if (q := int(self.kind(state).max())) == 1:
            return super().choose(state)
        assert self._probe is not None
        tried, finalists = self.foresight.survey(state, self.merit, q)
        paths = narrowed(self.foresight, state, tried, finalists.first, self._sizes(state, self._probe, q)[0])
        _, beam, _, samples = self._sizes(state, paths.futures, q)
        runs, worth = best_batch(paths, q, beam, samples)
        offers = paths.offers.but(open=paths.offers.open & (runs > 0))
        merit = offers.gains + 1e-9 * runs * offers.gains.amax(1, keepdim=True).clamp_min(1e-200)  # a tie: most runs
        place = offers.ranked(merit)[:, :1] if self.pick == "best" else self._sampled((merit * offers.open).log())
        return offers.only(place), worth.maximum(self.net_gain(state, finalists.first, worth > 0))

    def plan(self, state: State) -> tuple[Tensor, Tensor]:
        """As any planner's, or by gradient ascent where the paper has a smooth value for a batch of points."""
        if not self.climbs:
            return super().plan(state)
        return in_parts(self._by_climbing, state, self.kind(state), len(state))

    def criterion(self, state: State) -> Any:
        """That smooth value."""
        from bed_agents.planning.climbing import determinant, joint_improvement  # BoTorch is slow to import

        posterior = self.task.predictor.fit(state)  # type: ignore[attr-defined]
        return joint_improvement(posterior, state, self.samples) if self.layout.ranks else determinant(posterior)

    def climbed(self, state: State, criterion: Any, q: int) -> Tensor:
        """The best points `(B, q, D)`. One start is the last batch without the member that was run."""
        from bed_agents.planning.climbing import climb

        kept = state.history_x[:, :0]
        if self._last is not None and torch.equal(self._last[0], state.history_x[:, :-1]):
            distance = (self._last[1] - state.history_x[:, -1:]).norm(dim=2)
            kept = take(self._last[1], distance.topk(distance.shape[1] - 1).indices)
        self._last = state.history_x, climb(criterion, state, q, kept[:, :q])
        return self._last[1]

    def _by_climbing(self, state: State) -> tuple[Tensor, Tensor]:
        criterion, q = self.criterion(state), int(self.kind(state).max())
        batch = maximise(criterion.one_step, state)[:, None] if q == 1 else self.climbed(state, criterion, q)
        merit = criterion.one_step(batch.double())
        place = merit.argmax(1, keepdim=True) if self.pick == "best" or q == 1 else self._sampled(merit)
        return take(batch, place)[:, 0], torch.full_like(merit[:, 0], torch.inf)

    def _sampled(self, log_merit: Tensor) -> Tensor:
        return categorical(self.rng, log_merit.nan_to_num(-torch.inf).cpu()).to(log_merit.device)[:, None]

    def _sizes(self, state: State, futures: Futures, q: int) -> tuple[int, int, int, int | None]:
        """The designs to choose among, the sets in the beam, the paths of each, and how many of those are sampled."""
        combinations = results_listed(futures) ** (q - 1)
        samples = None if combinations <= max(self.samples, _LISTED * (results_listed(futures) <= 4)) else self.samples
        designs, each = min(max(32, 2 * q), state.action_mask.shape[1] or 128), samples or combinations
        return designs, int(min(max(_WORK // (q * each * designs * futures.work), 1), _WIDEST)), each, samples
