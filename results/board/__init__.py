"""The stored baselines of the suites: which rows there are, their tuning, and the cells that are run but not stored."""
