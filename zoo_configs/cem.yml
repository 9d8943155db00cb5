CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 50000
  n_envs: 4
