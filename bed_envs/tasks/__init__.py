"""The tasks, one small file each, and the priors that they draw from."""
