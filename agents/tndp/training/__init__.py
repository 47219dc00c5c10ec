"""One update: the rollout, the losses and the optimiser's step."""
