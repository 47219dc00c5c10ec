"""An opening whose steps only unlock a design: the task's rule forbids the informative designs until others have run.

The rule `allowed` is a black box. So a beam search tries sequences of open designs, until a target is open. It prefers
those that bring the open designs nearest to a target, as under a limit on each move, and then those that have opened
most designs, as under prerequisites.
"""

from dataclasses import dataclass
from typing import NoReturn, Self

import torch
from torch import Tensor

from bed_agents.planning.acquisition import Acquisition
from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.openings import Opening
from bed_agents.planning.scored_designs import ScoredDesigns
from bed_envs.core.futures import Futures, Shortlist, in_turn
from bed_envs.core.state import State

_TARGET_SHARE = 0.7  # of the best design's informativeness for its cost, from which a design is a target
_LOCKED_SHARE = 0.05  # of the best design's: if no open design has more, a base policy may never get further
_LINE_POINTS = 256  # in a box, from an open design to a target
_MAX_CANDIDATES = 512
_BEAM_WIDTH, _CHILDREN = 24, 32  # sequences that are kept, and the next designs that are tried after each
_MAX_STEPS = 100
_PATIENCE = 8  # steps with no progress, after which the rule is taken to be fixed
_FOLLOWERS = 8  # targets that the plan may run after the opening
_CHUNK = 32  # designs whose typical results are drawn together


@dataclass(frozen=True)
class _NoPosterior(Futures):
    """Stands in for the posterior, on paths that follow only the task's rule."""

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """Nothing is learned."""
        return self

    def value(self) -> NoReturn:
        """Not available."""
        raise NotImplementedError

    def results(self, picks: Tensor) -> NoReturn:
        """Not available."""
        raise NotImplementedError


def is_locked_out(tried: ScoredDesigns) -> Tensor:
    """Which problems `(B,)` have no open design that tells nearly as much as a closed one."""
    informativeness = tried.informativeness
    return informativeness.where(tried.open, 0.0).amax(1) < _LOCKED_SHARE * informativeness.amax(1)


def unlocking_opening(acquisition: Acquisition, state: State, tried: ScoredDesigns, n_steps: int) -> Opening | None:
    """Steps after which one problem's rule allows an informative design; None if it does now, or none were found."""
    task = acquisition.task
    if not (task.layout.restricted and tried.open.any()):
        return None
    is_target = _targets(acquisition, state, tried)
    if not is_target.any() or (is_target & tried.open[0]).any():
        return None
    candidates = _candidates(acquisition, state, tried)
    is_target = _targets(acquisition, state, candidates)
    root = FantasyPaths.root(task, state, candidates, _NoPosterior(candidates.shortlist))
    results = _median_results(acquisition, state, candidates)
    found = _search(root, results, is_target, min(n_steps - 1, _MAX_STEPS))
    if found is None:
        return None
    steps, is_unlocked = found
    rates = _rates(candidates)
    scores = [rates.where(mask, -torch.inf) for mask in (is_unlocked & is_target, is_target)]
    return Opening.of(candidates, steps, in_turn(scores, _FOLLOWERS)[0].tolist())


def _search(root: FantasyPaths, results: Tensor, is_target: Tensor, max_steps: int) -> tuple[list[int], Tensor] | None:
    """The shortest sequence of picks that the beam finds to open a target, and the designs `(P,)` that it leaves open.

    Every design is taken to give its typical one of `results (1, P, ...)`.
    """
    designs = root.scored.designs[0].double()
    distances = torch.cdist(designs, designs[is_target]).amin(1)  # of each design from the nearest target
    paths, was_open = root, root.open[0]
    sequences = root.run_counts.new_zeros(1, 0)
    nearest_yet, most_yet, n_idle = distances[was_open[0]].min(), was_open.sum(), 0
    for _ in range(max_steps):
        parents, picks = _children(paths.open[0], distances)
        if not len(picks):
            return None
        paths = paths.select(parents[None]).fantasize(picks[None], results[:, picks])
        sequences = torch.cat([sequences[parents], picks[:, None]], 1)
        is_open = paths.open[0]
        was_open = was_open[parents] | is_open

        has_arrived = (is_open & is_target).any(1)
        if has_arrived.any():
            best_rates = _rates(root.scored).where(is_open & is_target, 0.0).amax(1)
            best = _sorted_by(~has_arrived, paths.spent[0], -best_rates)[0]
            return sequences[best].tolist(), is_open[best]

        nearest, n_opened = distances.where(is_open, torch.inf).amin(1), was_open.sum(1)
        n_idle = 0 if nearest.min() < nearest_yet or n_opened.max() > most_yet else n_idle + 1
        if n_idle == _PATIENCE:
            return None
        nearest_yet, most_yet = nearest_yet.minimum(nearest.min()), most_yet.maximum(n_opened.max())
        kept = _sorted_by(nearest, -n_opened, distances[picks], paths.spent[0])[:_BEAM_WIDTH]
        paths, sequences, was_open = paths.select(kept[None]), sequences[kept], was_open[kept]
    return None


def _children(is_open: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
    """Each path's next designs to try, as its index and their pick, `(V,)` each.

    Of the designs that are open `(W, P)`, those nearest to a target take turns with an even spread of the others.
    """
    spread = (torch.arange(len(distances), device=distances.device) * 0.618034) % 1
    picks = in_turn([score.expand_as(is_open).where(is_open, -torch.inf) for score in (-distances, spread)], _CHILDREN)
    parents, positions = is_open.gather(1, picks).nonzero(as_tuple=True)
    return parents, picks[parents, positions]


def _sorted_by(*keys: Tensor) -> Tensor:
    """The order `(V,)` that sorts by the first of the `keys (V,)`, with ties by the next, and so on."""
    order = torch.arange(len(keys[0]), device=keys[0].device)
    for key in reversed(keys):
        order = order[key[order].argsort(stable=True)]
    return order


def _rates(scored: ScoredDesigns) -> Tensor:
    """Each design's informativeness for its cost, `(1, P)`."""
    return scored.informativeness / (scored.costs + 1e-3 * scored.costs.mean()).clamp_min(1e-30)


def _targets(acquisition: Acquisition, state: State, scored: ScoredDesigns) -> Tensor:
    """Which designs `(P,)` tell nearly as much as the best. A row that is used up or skipped can't be unlocked."""
    may_open = scored.open | ~acquisition.task.permits(state, scored.designs)
    if not acquisition.task.layout.actions.reusable:
        may_open = may_open & (state.started().gather(1, scored.rows) == 0)
    rates = _rates(scored).where(may_open, 0.0)[0]
    return rates > _TARGET_SHARE * rates.max()


def _candidates(acquisition: Acquisition, state: State, tried: ScoredDesigns) -> ScoredDesigns:
    """The designs that the search may use. In a box, they include the shortest line from an open one to a target."""
    rates = _rates(tried)
    tried = tried.select(in_turn([rates, rates.where(tried.open, -torch.inf)], _MAX_CANDIDATES))
    if not acquisition.task.layout.continuous:
        return tried
    open_points = tried.designs[0, tried.open[0]]
    targets = tried.designs[0, _targets(acquisition, state, tried)]
    start, end = divmod(int(torch.cdist(open_points, targets).argmin()), len(targets))
    shares = torch.linspace(0, 1, _LINE_POINTS, device=targets.device, dtype=targets.dtype)
    line = open_points[start].lerp(targets[end], shares[:, None])
    return tried.extended(acquisition.score(state, Shortlist.of_points(line[None]), acquisition.search_detail))


def _median_results(acquisition: Acquisition, state: State, scored: ScoredDesigns) -> Tensor:
    """A typical result `(1, P, ...)` of each design, for a rule that reads the results."""
    results = []
    for chunk in torch.arange(scored.n_designs, device=scored.rows.device)[None].split(_CHUNK, 1):
        futures = acquisition.futures(state, scored.shortlist.only(chunk), acquisition.search_detail)
        picks = chunk - chunk[:, :1]
        results.append(futures.paths(0 * picks).draw(picks, torch.full_like(picks, 0.5, dtype=torch.float64)))
    return torch.cat(results, 1)
