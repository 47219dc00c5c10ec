"""Whether the problems of a user's own task can be drawn ahead of the resets that use them.

The library's samplers draw independent problems, and keep nothing. A user's may count its calls, keep the last truth
for a later method, read a setting that is changed between episodes, or draw one number for the whole batch.
"""

from bed_envs.adapters.watch import is_ours
from bed_envs.core.batch import Batch
from bed_envs.core.task import Task

_STEP_METHODS = ("observe", "report", "metrics")
_FEWEST_TO_COMPARE = 8  # problems, which are all alike by chance too often if there are fewer


def is_users(task: Task) -> bool:
    """Whether the task's class is not one of the library's."""
    return not is_ours(type(task).__module__)


def has_own_step(task: Task) -> bool:
    """Whether a user's method runs during an episode, where it could read what the sampler left for it."""
    methods = [getattr(task, name) for name in _STEP_METHODS]
    return not all(is_ours(getattr(method, "__module__", "")) for method in methods)


def shares_a_draw(batch: Batch, earlier: Batch) -> bool:
    """Whether some real number is the same in all of a batch's problems, though an earlier call gave another."""
    if len(batch) < _FEWEST_TO_COMPARE:
        return False
    for name, values in vars(batch).items():
        before = getattr(earlier, name)
        if values.is_floating_point() and values.shape[1:] == before.shape[1:]:
            is_shared = (values == values[:1]).all(0) & (values[0] != values[0].round())
            if (is_shared & (values[0] != before[0])).any():
                return True
    return False
