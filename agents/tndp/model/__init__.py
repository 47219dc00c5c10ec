"""From a state to the heads' outputs."""
