"""The `bed-bench` command, and what it measures."""
