"""The edit distance between unordered trees."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment


class Tree(NamedTuple):
    """A label, the number of nodes, and the children in sorted order, so that equal trees compare equal."""

    label: str
    size: int
    children: tuple["Tree", ...]

    @classmethod
    def of(cls, label: str, *children: "Tree") -> "Tree":
        """A tree from children in any order."""
        return cls(label, 1 + sum(child.size for child in children), tuple(sorted(children)))

    def nodes(self) -> list["Tree"]:
        """Every subtree, this one first."""
        return [self, *(node for child in self.children for node in child.nodes())]

    def depth(self) -> int:
        """The number of edges on the longest path down."""
        return max((1 + child.depth() for child in self.children), default=0)


def edit_distance(relabel: Callable[[str, str], float]) -> Callable[[Tree, Tree], float]:
    """Zhang's constrained edit distance, with unit cost to insert or delete a node. It remembers shared subtrees.

    The constraint, that separate subtrees map to separate subtrees, makes an NP-hard problem polynomial.
    """

    @cache
    def trees(a: Tree, b: Tree) -> float:
        return min([forests(a, b) + relabel(a.label, b.label), *nested(trees, a, b)])

    @cache
    def forests(a: Tree, b: Tree) -> float:
        unmatched = a.size + b.size - 2
        if not (a.children and b.children):
            return unmatched
        saving = np.array([[s.size + t.size - trees(s, t) for t in b.children] for s in a.children])
        return min([unmatched - saving[linear_sum_assignment(saving, maximize=True)].sum(), *nested(forests, a, b)])

    def nested(distance: Callable[[Tree, Tree], float], a: Tree, b: Tree) -> list[float]:
        """The costs of mapping all of one side into a single child of the other."""
        into_b = [b.size - child.size + distance(a, child) for child in b.children]
        return into_b + [a.size - child.size + distance(child, b) for child in a.children]

    return trees
