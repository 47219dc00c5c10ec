"""Counting what an agent asks of a task's model: of its posterior, its simulator, and its sampler of truths.

While a count runs, the methods that answer are wrapped, and the call stack tells who asked. So nothing is paid outside
a suite, and a predictor needs no code to be counted. Only this process is seen.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from itertools import dropwhile, takewhile
from types import FunctionType
from typing import Any

from bed_envs.core.futures import Futures
from bed_envs.core.state import State
from bed_envs.core.task import Task

_SAMPLERS = ("sample", "sample_training", "cases")
_QUESTIONS = ("value", "gains", "informativeness")  # that planners put to imagined posteriors

# Modules, by the start of their names. What the harness asks is not the agent's: an env's own steps, the scoring, and
# the calls inside a counted call, whose wrapper is in this package too.
_HARNESS = ("bed_envs.adapters.", "bed_envs.core.fingerprint", "bed_train.")
_GO_BETWEENS = ("bed_envs.", "bed_eval.", "torch.", "contextlib", "functools")  # which ask on their caller's behalf
# TNDP's training simulates the steps that its budget counts. Only its aids ask for more.
_TNDP, _TNDP_FRONT, _TNDP_AIDS = "bed_agents.tndp.", "bed_agents.tndp.sb3.", "bed_agents.tndp.aids."


@dataclass
class ModelCalls:
    """What an agent has asked for.

    Attributes:
        calls: questions to a posterior, real or imagined, and simulated experiments. A batch of B counts as B.
        drew_truths: whether it drew problems with their hidden side.
    """

    calls: int = 0
    drew_truths: bool = False


@contextmanager
def counting_model_calls(task: Task) -> Iterator[ModelCalls]:
    """Count the calls to any task or predictor of the classes of this one's. One count runs at a time."""
    tally = ModelCalls()

    def count_states(arguments: list[Any], answer: Any) -> None:
        state = next((each for each in arguments if isinstance(each, State)), None)
        if state is not None and _agent_asks_the_model():
            tally.calls += len(state)

    def count_paths(arguments: list[Any], answer: Any) -> None:
        if _agent_asks_the_model():
            tally.calls += answer.shape[:2].numel()

    def note_truths(arguments: list[Any], answer: Any) -> None:
        tally.drew_truths |= any(not module.startswith(_GO_BETWEENS) for module in _callers(_HARNESS))

    predictor_classes, task_classes = type(task.predictor).__mro__, type(task).__mro__
    public = {name for kind in predictor_classes for name in vars(kind) if not name.startswith("_")}
    with ExitStack() as undo:
        _listen(predictor_classes, {"__call__", *public}, count_states, undo)
        _listen(_subclasses(Futures), _QUESTIONS, count_paths, undo)
        _listen(task_classes, ["observe"], count_states, undo)
        _listen(task_classes, _SAMPLERS, note_truths, undo)
        yield tally


Listener = Callable[[list[Any], Any], None]  # is given a call's arguments and its answer


def _listen(classes: Iterable[type], names: Iterable[str], listener: Listener, undo: ExitStack) -> None:
    """Tell `listener` of each call of the methods of these `names`, until `undo` closes."""
    for kind in classes:
        for name in names:
            if isinstance(method := vars(kind).get(name), FunctionType):
                setattr(kind, name, _heard(method, listener))
                undo.callback(setattr, kind, name, method)


def _heard(method: FunctionType, listener: Listener) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        answer = method(*arguments, **keywords)
        listener([*arguments, *keywords.values()], answer)
        return answer

    return call


def _agent_asks_the_model() -> bool:
    callers = _callers((*_HARNESS, _TNDP_FRONT))
    return any(module.startswith(_TNDP_AIDS) or not module.startswith((*_GO_BETWEENS, _TNDP)) for module in callers)


def _callers(harness: tuple[str, ...]) -> Iterator[str]:
    """The modules through which the present wrapped call came, innermost first, as far as one of the `harness`."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = dropwhile(lambda module: module == __name__, modules)
    return takewhile(lambda module: not module.startswith(harness), outside)


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))
