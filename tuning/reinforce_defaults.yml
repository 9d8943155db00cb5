# Only the budget, so REINFORCE's own defaults are the starting config.
n_timesteps: 20000
