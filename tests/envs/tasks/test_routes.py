import gzip
import json
from itertools import combinations, permutations

import gymnasium as gym
import numpy as np
import pytest

from bed_agents import make_agent
from bed_envs import BedError, make_task
from bed_envs.data.routes import read_routes
from bed_envs.data.tree_distance import Tree, edit_distance


def mol(smiles, *precursors):
    return {
        "type": "mol",
        "smiles": smiles,
        "children": [{"type": "reaction", "children": list(precursors)}] * bool(precursors),
    }


ESTER = "CCOC(C)=O"
REFERENCE = mol(ESTER, mol("CCO"), mol("CC(=O)O"))
ROUTES = [
    mol(ESTER, mol("CCBr", mol("C=C")), mol("CC(=O)Cl", mol("CC(=O)O"), mol("O=S(Cl)Cl"))),
    mol(ESTER, mol("OC(C)=O"), mol("OCC")),  # the reference, in another order and spelling
    mol(ESTER, mol("CCO", mol("CC=O")), mol("CC(=O)O")),  # one node more
]


def random_tree(rng, size):
    children, size = [], size - 1
    while size:
        children.append(random_tree(rng, part := rng.integers(1, size + 1)))
        size -= part
    return Tree.of(str(rng.integers(3)), *children)


def brute_force(a, b):
    """The cheapest of all constrained mappings, from their definition."""

    def paths(tree, here=()):
        return [(here, tree.label), *(p for i, child in enumerate(tree.children) for p in paths(child, (*here, i)))]

    def above(p, q):
        return q[: len(p)] == p

    def meet(p, q):
        return next(p[:n] for n in range(len(p), -1, -1) if above(p[:n], q))

    best = a.size + b.size
    for count in range(1, min(a.size, b.size) + 1):
        for left in combinations(paths(a), count):
            for right in permutations(paths(b), count):
                pairs = [(p[0], q[0]) for p, q in zip(left, right, strict=True)]
                if all(above(p, r) == above(q, s) for (p, q), (r, s) in permutations(pairs, 2)) and all(
                    above(meet(p, r), t) == above(meet(q, s), u) for (p, q), (r, s), (t, u) in permutations(pairs, 3)
                ):
                    best = min(
                        best, a.size + b.size - 2 * count + sum(p[1] != q[1] for p, q in zip(left, right, strict=True))
                    )
    return best


@pytest.mark.parametrize("seed", range(25))
def test_the_edit_distance_against_brute_force(seed):
    rng = np.random.default_rng(seed)
    a, b = random_tree(rng, rng.integers(1, 6)), random_tree(rng, rng.integers(2, 7))
    assert edit_distance(lambda x, y: float(x != y))(a, b) == brute_force(a, b)


def test_every_format_gives_the_same_scores_and_hides_the_order(tmp_path):
    pooled = {
        "smiles": ESTER,
        "reference": REFERENCE,
        "routes": [{"sources": {"p": i}, "tree": r} for i, r in enumerate(ROUTES)],
    }
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps(pooled).encode()))
    documents = {
        "b": ROUTES[::-1],
        "c": {"schema": {}, "data": [{"target": ESTER, "trees": ROUTES}]},
        "d": [ROUTES],
        "ref": [REFERENCE],
    }
    for name, content in documents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    (first,) = read_routes(tmp_path / "a.jsonl.gz")
    assert first.y[first.rank.argsort()][1:].tolist() == pytest.approx([1, np.exp(-1 / 4)]) and first.y.min() < 0.5
    for name in "bcd":
        (pool,) = read_routes(tmp_path / f"{name}.json", tmp_path / "ref.json")
        assert pool.name == first.name and (pool.y == first.y).all() and np.allclose(pool.x, first.x)
    env = gym.make("TopKRoutes-v0", data=tmp_path / "a.jsonl.gz", split="all", horizon=2)
    assert first.rank[make_agent("planner", env).predict(env.reset()[0])[0]] == 0


def test_aizynthfinders_own_scores_serve_without_a_reference(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([r | {"scores": {"state score": i / 4}} for i, r in enumerate(ROUTES)]))
    assert sorted(read_routes(tmp_path / "a.json")[0].y) == [0, 0.25, 0.5]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"id": "r9", "reference": REFERENCE, "routes": [{"tree": mol(ESTER, mol("C(("))}]},
            r"r9.*'C\(\(' does not parse",
        ),
        ({"id": "r9", "routes": [{"tree": REFERENCE}]}, "r9.*neither scores nor a reference"),
        ({"id": "r9", "features": [[1], [2]], "scores": [1]}, "r9.*one outcome for each row"),
        ({"id": "r9", "features": [[1], [2]], "scores": [1e9, 1e9 + 1]}, "r9.*float32"),
        ({"id": "r9", "features": [[1], [2]], "scores": [1, 2]}, "fewer than 3 routes: r9"),
    ],
)
def test_bad_records_are_named(tmp_path, record, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    with pytest.raises(BedError, match=message):
        make_task("TopKRoutes-v0", data=tmp_path, split="all")


def test_splits_share_no_molecule_and_small_pools_are_left_out(small_data):
    path = small_data / "routes.jsonl"
    parts = [make_task("TopKRoutes-v0", data=path, split=s, horizon=3).groups for s in ("train", "validation", "test")]
    assert sorted(name for part in parts for name in part) == sorted(f"m{i}" for i in range(40))
    with pytest.warns(UserWarning, match="5 molecules with fewer than 7 routes: m0"):
        assert make_task("TopKRoutes-v0", data=path, split="all", k=7).n_cases == 35


def test_the_order_of_precomputed_features_tells_nothing(tmp_path):
    def pool(order):
        record = {"id": "m", "features": [[i / 7] for i in order], "scores": [i / 50 for i in order]}
        (tmp_path / f"{order[0]}.json").write_text(json.dumps(record))
        return make_task("TopKRoutes-v0", data=tmp_path / f"{order[0]}.json", split="all").pools[0]

    rising, falling = pool(range(50)), pool(range(49, -1, -1))
    assert (rising.y == falling.y).all() and abs(np.corrcoef(rising.y, range(50))[0, 1]) < 0.4
    np.testing.assert_allclose(rising.x[:, 0] * 7, rising.y * 50, rtol=1e-5)
