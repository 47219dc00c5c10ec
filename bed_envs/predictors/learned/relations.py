"""Finding the relations that a table keeps in every row: formulas, sums, shares, orders and near ties."""

import math

import torch
from torch import Tensor

from bed_envs.predictors.learned.curves import has_edge, natural_support
from bed_envs.predictors.learned.formulas import find_formulas, find_steps
from bed_envs.predictors.learned.links import Gap, Linear, Link, Shares
from bed_envs.predictors.learned.margins import has_levels, is_whole
from bed_envs.predictors.learned.rounding import MOST_MISSED, Search, is_exact, shortened
from bed_envs.support.seeding import stream

NEARLY = 0.03  # of a column's deviation: a smaller residual is learned in its place, since a copula would blur it
MAX_ROUNDS = 5  # of residuals of residuals
CLEAR = 5.0  # standard errors, under which a coefficient is 0
BY_CHANCE = 8  # rows that would be out of order in unrelated columns, if an order is to count
_TIED_FIRST = 3.0  # how much rather a column with ties is kept than derived


def find_relations(table: Tensor) -> tuple[list[Link], Tensor]:
    """The links of a `table (N, V)` in the order of their removal, and what is free once they are removed, `(N, V)`."""
    search = Search.of(table)
    find_steps(search)
    find_formulas(search)
    _find_linear(search, is_first=True)
    _find_orders(search)
    for _ in range(MAX_ROUNDS):
        if not _find_linear(search, is_first=False):
            break
    return search.links, torch.stack(search.columns, 1)


def _find_linear(search: Search, is_first: bool) -> bool:
    """Add the exact linear relations: at first with those of shares, and later with the near ones. Say if any were."""
    varying = torch.tensor(search.varying)
    table, twins = (torch.stack(each, 1)[:, varying] for each in (search.columns, search.twins))
    is_tied = torch.tensor([_has_ties(column) for column in table.T])
    basis = _basis(table, is_tied, MOST_MISSED if is_first else NEARLY)
    if basis.all():
        return False
    sources, targets, places = table[:, basis], table[:, ~basis], varying[~basis]
    coefficients, exact = _regression(sources, targets, twins[:, basis], twins[:, ~basis])
    residuals = targets - sources @ coefficients
    constants = residuals.mean(0)
    constants = shortened(constants).where((shortened(constants) - constants).abs() < residuals.std(0), constants)
    constants = constants.where(constants.abs() > residuals.std(0), 0.0)
    bounds, keeps_bounds = _bounds(targets, residuals)
    is_near = _usual_spread(residuals) < MOST_MISSED * _usual_spread(targets)  # and not by one outlying row alone
    taken = exact | (is_near & keeps_bounds & ~is_tied[~basis] & (not is_first))
    groups: list[Shares] = []
    for at in exact.nonzero()[:, 0].tolist() if is_first else ():
        members = [*varying[basis][coefficients[:, at] != 0].tolist(), int(places[at])]
        factors = [*(-coefficients[:, at][coefficients[:, at] != 0]).tolist(), 1.0]
        if shares := _as_shares(search, members, factors, float(constants[at]), groups):
            groups.append(shares)
            taken[at] = False
    if taken.any():
        bounds = bounds.where(~exact, torch.tensor([[-math.inf], [math.inf]], dtype=bounds.dtype))
        whole = torch.tensor([is_whole(column) for column in targets.T])
        link = Linear(
            places[taken].tolist(), varying[basis].tolist(), coefficients[:, taken], bounds[:, taken], whole[taken]
        )
        search.add(link, dict(zip(places[exact & taken].tolist(), constants[exact & taken].tolist(), strict=True)))
    for shares in groups:
        search.add(shares)
    return bool(taken.any())


def _usual_spread(table: Tensor) -> Tensor:
    """Each column's median distance from its median."""
    return (table - table.median(0).values).abs().median(0).values


def _has_ties(column: Tensor) -> bool:
    """Whether it has levels, or a point mass at an end or at 0."""
    shares = [(column == value).double().mean() for value in (column.amin(), column.amax(), 0.0)]
    return has_levels(column) or bool(max(shares) > max(0.01, 3 / len(column)))


def _basis(table: Tensor, is_tied: Tensor, share: float) -> Tensor:
    """Which columns `(V,)` explain all but this `share` of each other's deviation.

    They are as unlike as can be, so a total is derived from its parts and not a part from the total.
    """
    sizes = torch.where(is_tied, _TIED_FIRST, 1.0).double()
    standard = (table - table.mean(0)) / table.std(0, correction=0) * sizes
    gram = standard.T @ standard / len(table)
    rest, basis = gram.clone(), torch.zeros_like(is_tied)
    while (is_open := rest.diagonal() > (share * sizes) ** 2).any():
        pivot = int(rest.diagonal().where(is_open, 0.0).argmax())
        basis[pivot] = True
        rest.addr_(rest[pivot].clone(), rest[pivot] / rest[pivot, pivot], alpha=-1)
    for _ in range(int((~basis).sum())):  # swap where that raises the volume (Goreinov's maxvol)
        inside, outside = basis.nonzero()[:, 0], (~basis).nonzero()[:, 0]
        weights = torch.linalg.solve(gram[inside][:, inside], gram[inside][:, outside]).abs()
        if weights.amax() < 1.01:
            break
        row, column = divmod(int(weights.argmax()), len(outside))
        basis[inside[row]], basis[outside[column]] = False, True
    return basis


def _regression(x: Tensor, y: Tensor, twin_x: Tensor, twin_y: Tensor) -> tuple[Tensor, Tensor]:
    """The plainest coefficients `(P, Q)` of `y (N, Q)` on `x (N, P)`, and which of its columns they give exactly."""
    spreads = x.std(0)[:, None]
    standard = (x - x.mean(0)) / spreads.T
    found = torch.linalg.lstsq(standard, y - y.mean(0), driver="gelsd").solution / spreads
    errors = torch.linalg.pinv(standard.T @ standard).diagonal().sqrt()[:, None] / spreads * (y - x @ found).std(0)
    sparse = found.where(found.abs() > CLEAR * errors + 1e-13 * y.std(0) / spreads, 0.0)
    best, exact = found, torch.zeros(y.shape[1], dtype=torch.bool)
    for coefficients in (found, sparse, shortened(sparse)):
        holds = is_exact(y - x @ coefficients, twin_y - twin_x @ coefficients, y.std(0))
        best, exact = coefficients.where(holds, best), exact | holds
    return best, exact


def _bounds(targets: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """The natural bounds `(2, Q)` of the `targets`, and whether the residuals of other rows would keep them."""
    supports = [natural_support(column) for column in targets.T]
    low, high = torch.tensor([(each.low, each.high) for each in supports], dtype=targets.dtype).T
    shuffled = targets - residuals + residuals[torch.randperm(len(targets), generator=stream(0, "residuals"))]
    inside = torch.stack([targets.amin(0).where(low.isfinite(), low), targets.amax(0).where(high.isfinite(), high)])
    near = torch.stack([low, high]).lerp(inside, 0.01).where(inside.isfinite(), inside)
    return near, ((shuffled < low) | (shuffled > high)).double().mean(0) < 1e-3


def _as_shares(
    search: Search, places: list[int], factors: list[float], total: float, others: list[Shares]
) -> Shares | None:
    """The relation as shares, if it is a sum of columns that are at least 0 and are in no other such sum."""
    columns = [search.columns[place] for place in places]
    is_taken = any(set(places) & set(other.places) for other in others)
    if is_taken or min(factors) <= 0 or any(column.amin() < 0 for column in columns):
        return None
    if max(factors) < 1.02 * min(factors):  # a plain sum, whose coefficients rounding has blurred
        sums = torch.stack(columns).sum(0)
        if is_exact(sums, torch.stack([search.twins[place] for place in places]).sum(0), columns[-1].std()):
            factors, round_total = [1.0] * len(places), float(shortened(sums.mean()))
            total = round_total if abs(round_total - sums.mean()) <= sums.std() + 1e-12 else float(sums.mean())
    return Shares(places, factors, total, all(map(is_whole, columns)) and set(factors) == {1.0})


def _find_orders(search: Search) -> None:
    """Add each column that is never below some others, from the highest down."""
    shared = {place for link in search.links if isinstance(link, Shares) for place in link.places}
    free = sorted(set(search.varying) - shared, key=lambda place: float(search.columns[place].mean()))
    some = torch.stack([column[:: max(len(column) // 32, 1)] for column in search.columns])
    while free:
        place = free.pop()
        upper, may_be_below = search.columns[place], (some[place] >= some).all(1).tolist()
        below = [each for each in free if may_be_below[each] and _are_ordered(search.columns[each], upper)]
        if not below:
            continue
        if followed := [each for each in below if _can_follow(upper, search.columns[each])]:
            search.add(_gap(search, place, followed, 1))
        elif _can_follow(search.columns[below[-1]], upper):
            search.add(_gap(search, below[-1], [place], -1))
            free.remove(below[-1])


def _are_ordered(lower: Tensor, upper: Tensor) -> bool:
    """Whether the order holds in every row, though the columns overlap and the gap comes near to closing."""
    gaps = upper - lower
    if gaps.amin() < 0 or gaps.amin() > gaps.std():
        return False
    return float(torch.searchsorted(upper.sort().values, lower).double().sum()) / len(lower) >= BY_CHANCE


def _can_follow(column: Tensor, anchor: Tensor) -> bool:
    """Whether a column keeps its kind as a gap from the `anchor`, or the order matters more."""
    if has_levels(column):
        return is_whole(column) and is_whole(anchor) and bool((column.unique().diff() == 1).all())
    if is_whole(column):
        return is_whole(anchor)
    gaps = (column - anchor).abs()
    return not _has_ties(column) or bool(gaps.amin() < NEARLY * gaps.std())


def _gap(search: Search, place: int, anchors: list[int], sign: int) -> Gap:
    column = search.columns[place]
    support, end = natural_support(column), float((sign * column).amax() * sign)
    limit = support.high if sign > 0 else support.low
    is_common_end = (column == end).double().mean() > 0.01
    if has_levels(column) or is_common_end or has_edge((-sign * column).unique(), -sign * limit):
        limit = end
    for link in search.links:  # the limit of a column that follows this one holds for this one too
        if isinstance(link, Gap) and link.sign == sign and link.limit is not None and place in link.anchors:
            limit = sign * min(sign * limit, sign * link.limit)
    whole = all(is_whole(search.columns[each]) for each in (place, *anchors))
    return Gap(place, anchors, sign, limit if math.isfinite(limit) else None, whole)
