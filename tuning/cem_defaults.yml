# Only the budget and the slots that CEM picks for an id, so its own defaults are the starting config.
n_timesteps: 20000
n_envs: 6
