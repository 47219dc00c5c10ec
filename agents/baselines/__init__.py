"""The agents that need no training."""
