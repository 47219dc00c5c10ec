"""Paired comparison of agents: `compare` in Python, `bed-eval` on the command line."""

from typing import TYPE_CHECKING

from bed_envs import lazy

if TYPE_CHECKING:
    from bed_eval.comparing import compare
    from bed_eval.comparison import Comparison
    from bed_eval.exact import exact_value

__all__ = ["Comparison", "compare", "exact_value"]
__getattr__ = lazy.exports(__name__, {"comparing": ["compare"], "comparison": ["Comparison"], "exact": ["exact_value"]})
