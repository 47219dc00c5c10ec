"""Paired comparison of agents: `compare` in Python, `bed-eval` on the command line."""

from typing import TYPE_CHECKING

from bed_envs import lazy

if TYPE_CHECKING:
    from bed_eval.comparing import compare
    from bed_eval.comparison import Comparison

__all__ = ["Comparison", "compare"]
__getattr__ = lazy.exports(__name__, {"comparing": ["compare"], "comparison": ["Comparison"]})
