"""From the cards and weights of versions 1 and 2, which had three networks, to those of today's one."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]
_RETIRED = ("outlook", "patience", "expected_rewards")
_OF_A_MODEL = {"prediction_head.": "parameter_head.", "prior_mean": "prior.centre", "prior_sd": "prior.spread"}


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings without the retired ones. An outlook becomes a kind of token."""
    kept = {name: value for name, value in stored.items() if name not in _RETIRED}
    return kept | ({"tokens": stored["outlook"], "head": "none"} if stored.get("outlook") else {})


def card(stored: dict[str, Any]) -> dict[str, Any]:
    """A card of any version, as today's."""
    if stored["version"] >= 3:
        return stored
    now: dict[str, Any] = {"head": "outcomes", "tokens": "paper", "hints": False} | settings(stored["settings"])
    if "prior" in stored:
        now |= {"head": "parameters", "tokens": "landmarks", "teacher": now.get("myopic", 0) > 0}
        now |= {"warmup": 0.0, "horizon": None, "bf16": False, "compile": False}  # they had no effect
    elif now.get("algo") != "ppo":
        now |= {"n_minibatches": 1, "n_epochs": 1}
    others = {name: value for name, value in stored.items() if name != "prior"}
    return others | {"version": 3, "settings": now, "sizes": stored.get("prior", {})}


def tensors(stored: dict[str, Any], weights: Tensors, optimizer: Tensors) -> tuple[Tensors, Tensors]:
    """The weights and the optimiser's state that came with the card `stored`, as today's."""
    if stored["version"] >= 3 or "prior" not in stored:
        return weights, optimizer
    weights = dict(weights)
    for old, new in _OF_A_MODEL.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    for unit in ("centre", "spread"):
        both = weights.pop(f"scales.{unit}")
        weights[f"reader.designs.{unit}"], weights[f"reader.results.{unit}"] = both[:-1], both[-1:]
    # One head gave the value and s, where the log odds of stopping were 3 (s - 1).
    weight, bias = weights["value_head.2.weight"], weights["value_head.2.bias"]
    weights |= {"value_head.2.weight": weight[:1], "value_head.2.bias": bias[:1]}
    if stored["layout"].get("price") is not None:
        weights |= {f"stop_head.0.{part}": weights[f"value_head.0.{part}"] for part in ("weight", "bias")}
        weights |= {"stop_head.2.weight": 3 * weight[1:], "stop_head.2.bias": 3 * (bias[1:] - 1)}
    places = sorted({int(name.partition(".")[0]) for name in optimizer if "." in name})
    last_layer = tuple(f"{place}." for place in places[-2:])
    return weights, {
        name: value[:1] if name.startswith(last_layer) and value.dim() else value for name, value in optimizer.items()
    }


def rename_in_place(network: object, weights: Tensors, prefix: str, *_: object) -> None:
    """A hook for `load_state_dict`: the embedders now belong to the reader. A stock algorithm's zip has no card."""
    for name in list(weights):
        if re.match(re.escape(prefix) + "embed_", name):
            weights[f"{prefix}reader.{name.removeprefix(prefix)}"] = weights.pop(name)
