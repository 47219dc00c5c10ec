"""One way to look ahead: the gain of a design or a batch, rollouts, and the rule for stopping."""
