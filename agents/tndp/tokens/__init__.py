"""From states to tokens: one file for each way to read a history and a pool."""
