default:
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 1
  learning_rate: lin_0.003
  episode_decay: 0.9
  clip_range: 0.2

# PongPolicy's defaults are this recipe's settings.
sb3_arena/Pong-v0:
  policy: PongPolicy
  n_timesteps: 450000
  n_envs: 16

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  n_envs: 1
  learning_rate: lin_0.007

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 40000
  n_envs: 1
  learning_rate: lin_0.005
  gamma: 0.95
  gae_lambda: 0.85
  clip_range: 0.2

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 30000
  n_envs: 1
  learning_rate: lin_0.005
  gae_lambda: 0.85
