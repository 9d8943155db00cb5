default:
  pop_size: {low: 8, high: 96, log: true}
  initial_std: {low: 0.2, high: 2, log: true}
  extra_noise_std: {low: 0.1, high: 1, log: true}
  noise_multiplier: {low: 0.97, high: 1}
  weight_decay: {low: 0, high: 0.05}
  n_eval_episodes: {low: 1, high: 4, log: true}
  initial_horizon: {low: 50, high: 500, log: true}
  policy_kwargs.bias_scale: {low: 0.05, high: 1, log: true}
  policy_kwargs.net_arch: [[], [8], [16], [32]]

# The start angle sways a score more than the policy does, so a generation needs many episodes.
Pendulum-v1:
  pop_size: {low: 96, high: 384, log: true}
  initial_std: {low: 0.7, high: 3, log: true}
  extra_noise_std: {low: 0.3, high: 2, log: true}
  noise_multiplier: {low: 0.97, high: 1}
  n_eval_episodes: {low: 1, high: 4, log: true}
