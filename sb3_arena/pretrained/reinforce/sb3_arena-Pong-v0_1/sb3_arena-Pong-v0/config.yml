n_timesteps: 540000
policy: PongPolicy
n_envs: 32
