default:
  n_timesteps: 1000000
  n_envs: 1

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 8
  pop_size: 8
  mirrored: false

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 10000000
  n_envs: 128
  pop_size: 128
  n_top: 12
  n_eval_episodes: 8
  initial_std: 3
  extra_noise_std: 0.4
  noise_multiplier: 0.985
  policy_kwargs: {activation_fn: nn.ReLU}

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 1000000
  n_envs: 48
  pop_size: 48
  n_top: 8
  n_eval_episodes: 3
  noise_multiplier: 0.9

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 3000000
  n_envs: 64
  pop_size: 51
  n_top: 19
  n_eval_episodes: 4
  initial_std: 1.76
  extra_noise_std: 0.04
  noise_multiplier: 0.9933
  policy_kwargs: {activation_fn: nn.ReLU, net_arch: [8]}

MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 1500000
  n_envs: 64
  pop_size: 128
  n_top: 6
  initial_std: 2
  noise_multiplier: 0.9
