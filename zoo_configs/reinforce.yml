default:
  n_timesteps: 300000
  n_envs: 1

# PongPolicy's defaults are the settings of both recipes.
sb3_arena/Pong-v0:
  policy: PongPolicy
  n_timesteps: 400000
  n_envs: 8
  learning_rate: lin_0.004

# ALE/Pong-v5 and PongNoFrameskip-v4, which PongPolicy plays through PongInput. Another game gets PongInput's error.
atari:
  policy: PongPolicy
  n_timesteps: 600000
  n_envs: 8
  learning_rate: lin_0.004

# A bold update after every episode suits a task this small and this sure in its rewards.
CartPole-v1:
  n_timesteps: 20000
  learning_rate: lin_0.007
  n_episodes: 1
  episode_decay: 0.93
  min_weight: 0.01
  clip_range: 0.4
  gae_lambda: 0.93
  target_kl: .inf
  normalize_advantage: false
  logit_coef: 0
  search_after: 0
  policy_kwargs: {net_arch: [64], value_lr_scale: 3}

# Wide noise finds the flag.
MountainCarContinuous-v0:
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
  target_kl: .inf
  normalize_advantage: false
  policy_kwargs: {net_arch: [64], value_lr_scale: 3, log_std_init: 0.5}

# The rest have the class defaults, and a budget that fits the task.
Pendulum-v1: {n_timesteps: 60000}
Acrobot-v1: {n_timesteps: 50000}
MountainCar-v0: {n_timesteps: 60000}
CliffWalking-v1: {n_timesteps: 100000}
FrozenLake-v1: {n_timesteps: 200000}
Blackjack-v1: {n_timesteps: 100000}
Taxi-v4: {n_timesteps: 250000}
LunarLander-v3: {n_timesteps: 300000}
LunarLanderContinuous-v3: {n_timesteps: 400000}
Hopper-v5: {n_timesteps: 400000}
HalfCheetah-v5: {n_timesteps: 400000}
BipedalWalker-v3: {n_timesteps: 1000000}

# Any turn-based PettingZoo game, which is played against past selves. The entropy bonus keeps those varied.
turn_based:
  n_timesteps: 300000
  n_envs: 128
  learning_rate: lin_0.004
  gae_lambda: 0.9
  ent_coef: 0.06
  batch_size: 512
  policy_kwargs: {net_arch: [128, 128], activation_fn: nn.ReLU}

# These were not tuned on real Unity. Here n_envs counts players.
unity:Banana:
  n_timesteps: 600000
  n_envs: 1
  env_kwargs: {no_graphics: true}
  # As in Udacity's course, so that `export --format udacity` can write it.
  policy_kwargs: {net_arch: [64, 64], activation_fn: nn.ReLU}

unity:3DBall:
  n_timesteps: 300000
  n_envs: 1
  env_kwargs: {no_graphics: true}

# Any other scene. Agents that Unity has in one group, or in opposing teams, are trained as a match.
unity:
  n_timesteps: 300000
  n_envs: 1
  env_kwargs: {agents_per_match: auto}
