n_timesteps: 200000
policy: MlpPolicy
n_envs: 12
pop_size: 24
