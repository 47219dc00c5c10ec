"""Training runs with checkpoints: `train` in Python, `bed-train` on the command line."""

from typing import TYPE_CHECKING

from bed_envs import lazy

if TYPE_CHECKING:
    from bed_train.plan import Plan
    from bed_train.run import train

__all__ = ["Plan", "train"]
__getattr__ = lazy.exports(__name__, {"plan": ["Plan"], "run": ["train"]})
