n_timesteps: 600000
policy: PongPolicy
n_envs: 8
learning_rate: lin_0.004
env_wrapper: sb3_arena.envs.PongInput
