n_timesteps: 100000
n_envs: 12
pop_size: 12
n_top: 3
mirrored: false
initial_horizon: 80
doubling_share: 0.0
weight_decay: 0.0
