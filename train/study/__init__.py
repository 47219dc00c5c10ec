"""A grid of tasks, agents, settings and seeds: `run_study` in Python, `bed-study` on the command line."""
