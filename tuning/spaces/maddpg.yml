default:
  learning_rate: {low: 0.0002, high: 0.005, log: true}
  gamma: {low: 0.9, high: 0.995}
  tau: {low: 0.005, high: 0.2, log: true}
  n_steps: {low: 1, high: 16, log: true}
  batch_size: [64, 128, 256]
  noise_std: {low: 0.1, high: 1, log: true}
  noise_half_life: {low: 1000, high: 30000, log: true}
