default:
  pop_size: {low: 6, high: 128, log: true}
  n_top: {low: 0.04, high: 0.5, log: true, times: pop_size}
  initial_std: {low: 0.1, high: 3, log: true}
  extra_noise_std: {low: 0.01, high: 1, log: true}
  noise_multiplier: {low: 0.9, high: 1}
  n_eval_episodes: {low: 1, high: 4, log: true}
  policy_kwargs.net_arch: [[], [8], [16], [32]]
