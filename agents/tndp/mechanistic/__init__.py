"""TNDP for mechanistic models: mixture heads over parameters and designs, and their training."""
