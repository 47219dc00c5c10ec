"""TNDP as a Stable-Baselines3 algorithm, and its network as a policy for the stock ones."""
