"""The simulator as Gymnasium and Stable-Baselines3 see it, and the registry of ids."""
