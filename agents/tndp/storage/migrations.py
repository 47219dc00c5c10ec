"""From each stored shape of a TNDP to today's parts.

Versions 1 and 2 had three networks, and version 3 had one with optional heads. `card` and `tensors` bring the first
two to version 3. From there the weights are renamed as they are loaded, since a stock algorithm's zip has no card.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from bed_agents.tndp import parts
from bed_agents.tndp.network import Network
from bed_agents.tndp.settings import aids_used
from bed_agents.tndp.storage import outlook

Tensors = dict[str, Tensor]
_RETIRED = ("outlook", "patience", "expected_rewards")
_OF_A_MODEL = {"prediction_head.": "parameter_head.", "prior_mean": "prior.centre", "prior_sd": "prior.spread"}
# How a weight's name began in version 3, and how it may begin today.
_RULE_WEIGHT = "encoder.log_rule_weight"
_PARAMETER_HEADS = "prediction_head.", "prediction_head.of_parameters."
_RENAMED = {
    "trust": [_RULE_WEIGHT],
    "embed_": ["encoder.embed_"],  # before version 3
    "reader.": ["encoder."],
    "encoder.": ["encoder.attention."],
    "trunk.first.": ["encoder.read_sum."],
    "trunk.second.": ["encoder.refine."],
    "trunk.planner.": ["encoder.planner."],
    "prediction_head.": ["prediction_head.mlp."],
    "label_head.": ["prediction_head.linear."],
    "labels.": ["prediction_head.units."],
    "parameter_head.": [f"{head}mlp." for head in _PARAMETER_HEADS],
    "prior.": [f"{head}prior." for head in _PARAMETER_HEADS],
    "relabellings": [f"{head}relabellings" for head in _PARAMETER_HEADS],
    "query_head.": ["policy_head.mlp."],
    "free_head.": ["policy_head.free."],
    "anchored_head.": ["policy_head.anchored."],
    "value_head.": ["value_head.mlp."],
    "stop_head.": ["value_head.stop."],
}


def build_network(blueprint: parts.Blueprint) -> Network:
    """The network that a stored or new blueprint describes. It loads the weights of every version."""
    if outlook.is_outlook(vars(blueprint.settings)):
        network = outlook.build_network(blueprint.layout, blueprint.settings, blueprint.gp)
    else:
        network = parts.build_network(blueprint)
    network.register_load_state_dict_pre_hook(_rename_weights)
    return network


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings without the retired ones. An outlook becomes a kind of token."""
    kept = {name: value for name, value in stored.items() if name not in _RETIRED}
    return kept | ({"tokens": stored["outlook"], "head": "none"} if stored.get("outlook") else {})


def card(stored: dict[str, Any]) -> dict[str, Any]:
    """A card of any version, with today's entries."""
    now = stored if stored["version"] >= 3 else _as_version_3(stored)
    aids = ["posterior"] if outlook.is_outlook(now["settings"]) else aids_used(now["settings"])
    return {"aids": aids} | now


def _as_version_3(stored: dict[str, Any]) -> dict[str, Any]:
    now: dict[str, Any] = {"head": "outcomes", "tokens": "paper", "hints": False} | settings(stored["settings"])
    if "prior" in stored:
        now |= {"head": "parameters", "tokens": "landmarks", "teacher": now.get("myopic", 0) > 0}
        now |= {"warmup": 0.0, "horizon": None, "bf16": False, "compile": False}  # they had no effect
    elif now.get("algo") != "ppo":
        now |= {"n_minibatches": 1, "n_epochs": 1}
    others = {name: value for name, value in stored.items() if name != "prior"}
    return others | {"version": 3, "settings": now, "sizes": stored.get("prior", {})}


def tensors(stored: dict[str, Any], weights: Tensors, optimizer: Tensors) -> tuple[Tensors, Tensors]:
    """The weights and the optimiser's state that came with the card `stored`, as version 3 had them."""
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


def _rename_weights(network: nn.Module, weights: Tensors, prefix: str, *_: object) -> None:
    """A hook for `load_state_dict`, which gives old weights today's names.

    A network with no rule to follow once had a weight for one all the same. That is dropped.
    """
    names = network.state_dict().keys()
    for stored in [name.removeprefix(prefix) for name in weights if name.startswith(prefix)]:
        if stored in names:
            continue
        candidates = [new + stored[len(old) :] for old in _RENAMED if stored.startswith(old) for new in _RENAMED[old]]
        if found := [name for name in candidates if name in names]:
            weights[prefix + found[0]] = weights.pop(prefix + stored)
        elif candidates == [_RULE_WEIGHT]:
            del weights[prefix + stored]


def without_dropped_weight(policy: nn.Module, state: Mapping[int, Any]) -> dict[int, Any]:
    """An optimiser's `state`, by each parameter's place, without that of the weight that `_rename_weights` drops.

    That weight was the first of the network's, and the others are in the order that they had.
    """
    names = [name for name, _ in policy.named_parameters()]
    dropped = next(place for place, name in enumerate(names) if name.startswith("network."))
    return {place - (place > dropped): each for place, each in state.items() if place != dropped}


def drops_a_weight(policy: nn.Module, weights: Tensors) -> bool:
    """Whether a TNDP's stored `weights` have one that today's network has not."""
    return "trust" in weights and f"network.{_RULE_WEIGHT}" not in policy.state_dict()


def stock_optimizer_state(policy: nn.Module, optimizer: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """A hook for the `load_state_dict` of a stock algorithm's optimiser, whose zip may hold the dropped weight."""
    count, (group, *others) = len(optimizer.param_groups[0]["params"]), stored["param_groups"]
    if others or len(group["params"]) != count + 1:
        return stored
    group = group | {"params": list(range(count))}
    return {"state": without_dropped_weight(policy, stored["state"]), "param_groups": [group]}
