default:
  n_timesteps: 1000000
  n_envs: 1

# An easy task, so one short round is a whole generation.
CartPole-v1:
  n_timesteps: 100000
  n_envs: 12
  pop_size: 12
  n_top: 3
  mirrored: false
  initial_horizon: 80
  doubling_share: 0
  weight_decay: 0

# A tanh network with small biases is nearly an odd function, which cannot swing a pendulum up.
Pendulum-v1:
  n_timesteps: 6000000
  n_envs: 128
  pop_size: 256
  n_top: 48
  initial_std: 1.5
  weight_decay: 0
  policy_kwargs: {activation_fn: nn.ReLU, bias_scale: 0.5}

# Parallel envs cost our simulators of the next three next to nothing.
Acrobot-v1:
  n_timesteps: 300000
  n_envs: 16
  pop_size: 32

MountainCar-v0:
  n_timesteps: 2000000
  n_envs: 32
  pop_size: 64
  initial_std: 2
  policy_kwargs: {activation_fn: nn.ReLU}

MountainCarContinuous-v0:
  n_timesteps: 500000
  n_envs: 16
  pop_size: 32

LunarLander-v3:
  n_timesteps: 800000

LunarLanderContinuous-v3:
  n_timesteps: 400000

BipedalWalker-v3:
  n_timesteps: 3000000

Swimmer-v5:
  n_timesteps: 400000

Hopper-v5:
  n_timesteps: 1000000

HalfCheetah-v5:
  n_timesteps: 1000000

FrozenLake-v1:
  n_timesteps: 300000

CliffWalking-v1:
  n_timesteps: 1000000

Blackjack-v1:
  n_timesteps: 150000
