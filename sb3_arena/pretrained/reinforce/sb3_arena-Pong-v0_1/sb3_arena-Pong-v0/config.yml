n_timesteps: 540000
policy: PongPolicy
n_envs: 32
learning_rate: lin_0.0024
