default:
  n_timesteps: 200000
  n_envs: 1
  learning_rate: lin_0.003
  episode_decay: 0.9
  clip_range: 0.2

# PongPolicy's defaults are this recipe's settings.
sb3_arena/Pong-v0:
  policy: PongPolicy
  n_timesteps: 540000
  n_envs: 32
  learning_rate: lin_0.0024

# ALE's own ids get PongPolicy's error, which names the id to use, and not a network of 100,800 dense inputs.
atari:
  policy: PongPolicy
  n_timesteps: 540000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  n_envs: 1
  learning_rate: lin_0.007

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 40000
  n_envs: 1
  learning_rate: lin_0.00434
  gamma: 0.9679
  episode_decay: 0.8255
  gae_lambda: 0.6773
  clip_range: 0.207
  policy_kwargs: {net_arch: [32, 32]}

# Some seeds settle on a policy that never reaches the goal. Many episodes to an update and whole returns make that rare.
Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 160000
  n_envs: 16
  n_episodes: 16
  learning_rate: lin_0.004
  episode_decay: 0.85
  gae_lambda: 1.0
  clip_range: 0.2
  ent_coef: 0.03
  batch_size: 2048

# Wide noise finds the flag.
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 400000
  n_envs: 16
  n_episodes: 16
  learning_rate: lin_0.004
  gamma: 0.999
  episode_decay: 0.8
  gae_lambda: 1.0
  clip_range: 0.2
  ent_coef: 0.01
  batch_size: 4096
  policy_kwargs: {log_std_init: 0.5}

# Random steps never reach the flag, so there would be nothing to learn from. Held for several steps, they sometimes do.
# Scores are still those of the plain task.
MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 12000
  n_envs: 1
  env_wrapper:
    - gymnasium.wrappers.RepeatAction: {num_repeats: 10}
  n_episodes: 8
  learning_rate: lin_0.005
  episode_decay: 0.9
  ent_coef: 0.01
