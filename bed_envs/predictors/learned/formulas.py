"""Finding the columns that others determine by a curve or by thresholds, as a fit's derived quantities often are."""

from itertools import combinations_with_replacement, permutations

import torch
from torch import Tensor

from bed_envs.predictors.learned.links import Columns, Formula, Steps, Term
from bed_envs.predictors.learned.margins import LEAST_ROWS, has_levels, is_whole
from bed_envs.predictors.learned.rounding import MOST_MISSED, Search, is_exact, shortened

MAX_TERMS = 6
MAX_PRODUCTS, MAX_RATIOS = 40, 20  # columns, up to which their products and their ratios are tried as terms
PROGRESS = 0.75  # the most of the unexplained variance that a useful term leaves
_ROWS = 200  # on which terms are chosen


def find_formulas(search: Search) -> None:
    """Add each column that is exactly a formula of others, unless that is linear. The last are tried first."""
    varying, rows = search.varying, _some_rows(search.columns)
    some = [column[rows] for column in search.columns]
    terms = _terms(search.columns, varying)
    values = torch.stack([term.of(some) for term in terms], 1)
    values = torch.nn.functional.normalize(values - values.mean(0), dim=0)
    uses = torch.tensor([(term.places * 2)[:2] for term in terms])
    is_free = torch.ones(len(terms), dtype=torch.bool)
    smooth = [place for place in varying if not (has_levels(search.columns[place]) or is_whole(search.columns[place]))]
    for place in sorted(smooth, key=lambda place: (_is_chance(search.columns[place]), -place)):
        usable = is_free & (uses != place).all(1)
        for target in _of_one(search.columns, place):
            chosen = _chosen(values, usable, target.of(some))
            if chosen and (formula := _verified(search, target, [terms[each] for each in chosen])):
                if any(term.operation != "itself" for term in (target, *formula.terms)):
                    search.add(formula)
                    is_free = usable
                break


def find_steps(search: Search) -> None:
    """Add each column of a few levels that thresholds on another column determine."""
    orders: dict[int, Tensor] = {}
    for place in [place for place in reversed(search.varying) if has_levels(search.columns[place])]:
        count = len(search.columns[place].unique())
        for source in [each for each in search.varying if each != place] if len(search.columns) <= 100 else ():
            order = orders[source] if source in orders else orders.setdefault(source, search.columns[source].argsort())
            levels, sources = search.columns[place][order], search.columns[source][order]
            changes = levels.diff().nonzero()[:, 0]
            runs = changes.diff(prepend=torch.tensor([-1]), append=torch.tensor([len(order) - 1]))
            if len(changes) <= 2 * count and runs.amin() >= LEAST_ROWS and (sources.diff()[changes] > 0).all():
                thresholds = (sources[changes] + sources[changes + 1]) / 2
                search.add(Steps(place, source, thresholds, torch.cat([levels[changes], levels[-1:]])))
                break


def _some_rows(columns: Columns) -> Tensor:
    return torch.linspace(0, len(columns[0]) - 1, min(_ROWS, len(columns[0]))).long()


def _is_chance(column: Tensor) -> bool:
    return bool(column.amin() > 0 and column.amax() < 1)


def _of_one(columns: Columns, place: int) -> list[Term]:
    """A column itself, and its log and logit where it has them."""
    operations = ["itself"] + ["log"] * bool(columns[place].amin() > 0) + ["logit"] * _is_chance(columns[place])
    return [Term(operation, (place,)) for operation in operations]


def _terms(columns: Columns, varying: list[int]) -> list[Term]:
    terms = [term for place in varying for term in _of_one(columns, place)]
    if len(varying) <= MAX_PRODUCTS:
        terms += [Term("product", pair) for pair in combinations_with_replacement(varying, 2)]
    if len(varying) <= MAX_RATIOS:
        terms += [Term("ratio", pair) for pair in permutations(varying, 2) if columns[pair[1]].all()]
    return terms


def _chosen(values: Tensor, usable: Tensor, target: Tensor) -> list[int]:
    """The terms that forward selection takes from unit `values (N, M)`, if they leave little of the `target`."""
    chosen: list[int] = []
    rest = torch.nn.functional.normalize(target - target.mean(), dim=0)
    directions, lengths = values[:, :0], usable.double()
    while len(chosen) < MAX_TERMS:
        explained, best = ((rest @ values).square() / lengths).where(lengths > 1e-12, 0.0).max(0)
        if explained <= (1 - PROGRESS) * rest.square().sum() or rest.norm() < 1e-12:
            break
        direction = values[:, best] - directions @ (values[:, best] @ directions)
        direction = direction / direction.norm()
        directions, lengths = torch.cat([directions, direction[:, None]], 1), lengths - (direction @ values).square()
        rest = rest - direction * (direction @ rest)
        chosen.append(int(best))
    return chosen if rest.norm() < MOST_MISSED else []


def _verified(search: Search, target: Term, terms: list[Term]) -> Formula | None:
    """The formula with the fewest of these terms that is exact on all the rows, if there is one."""
    formula = _exact(search, target, terms)
    for term in reversed(terms) if formula else ():
        assert formula is not None
        formula = _exact(search, target, [each for each in formula.terms if each != term]) or formula
    return formula


def _exact(search: Search, target: Term, terms: list[Term]) -> Formula | None:
    if not terms:
        return None
    x, twin_x = (torch.stack([term.of(each) for term in terms], 1) for each in (search.columns, search.twins))
    y, twin_y = target.of(search.columns), target.of(search.twins)
    spreads = x.std(0)
    found = torch.linalg.lstsq((x - x.mean(0)) / spreads, (y - y.mean())[:, None], driver="gelsd").solution[:, 0]
    for coefficients in (shortened(found / spreads), found / spreads):
        misses = y - x @ coefficients
        if is_exact(misses, twin_y - twin_x @ coefficients, y.std()):
            constant = float(misses.median()) if misses.median().abs() > misses.std() else 0.0
            return Formula(target, tuple(terms), tuple(coefficients.tolist()), constant)
    return None
