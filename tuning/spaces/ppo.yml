learning_rate: {low: 1e-4, high: 3e-3, log: true}
gamma: {low: 0.9, high: 0.999}
n_steps: [256, 512, 1024]
clip_range: [0.1, 0.2, lin_0.3]
policy_kwargs:
  net_arch: [[64], [64, 64]]
