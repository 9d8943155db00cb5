n_timesteps: 400000
policy: PongPolicy
n_envs: 8
learning_rate: lin_0.004
