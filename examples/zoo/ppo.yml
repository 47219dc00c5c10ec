# python -m rl_zoo3.train --algo ppo --env DecisionAL-v0 --gym-packages bed_envs --conf-file examples/zoo/ppo.yml
DecisionAL-v0:
  policy: bed_agents.TNDPPolicy
  env_kwargs: {n_candidates: 48}
  n_timesteps: 40000
  n_envs: 32
  n_steps: 20
  batch_size: 128
  n_epochs: 2
  learning_rate: 0.002
  gae_lambda: 0.3
