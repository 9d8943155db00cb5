default:
  pop_size: {low: 6, high: 192, log: true}
  n_top: {low: 0.04, high: 0.5, log: true, times: pop_size}
  initial_std: {low: 0.2, high: 3, log: true}
  extra_noise_std: {low: 0.03, high: 1, log: true}
  noise_multiplier: {low: 0.85, high: 1}
  n_eval_episodes: {low: 1, high: 4, log: true}
  policy_kwargs.net_arch: [[], [8], [16], [32]]

# The start angle sways a score more than the policy does, so a candidate needs many episodes.
Pendulum-v1:
  pop_size: {low: 32, high: 256, log: true}
  n_top: {low: 0.04, high: 0.3, log: true, times: pop_size}
  initial_std: {low: 1, high: 6, log: true}
  extra_noise_std: {low: 0.1, high: 0.6, log: true}
  noise_multiplier: {low: 0.96, high: 1}
  n_eval_episodes: {low: 2, high: 12, log: true}
