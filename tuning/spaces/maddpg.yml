default:
  learning_rate: {low: 0.0002, high: 0.005, log: true}
  gamma: {low: 0.9, high: 0.995}
  tau: {low: 0.005, high: 0.2, log: true}
  n_steps: {low: 1, high: 16, log: true}
  batch_size: [64, 128, 256]
  noise_std: {low: 0.1, high: 1, log: true}
  noise_half_life: {low: 1000, high: 30000, log: true}

# gamma and n_steps follow a game's time limit by themselves, and discrete actions get no noise.
pettingzoo:
  learning_rate: {low: 0.0002, high: 0.005, log: true}
  tau: {low: 0.005, high: 0.2, log: true}
  batch_size: [64, 128, 256]
  final_saturation_penalty: {low: 0.00005, high: 0.01, log: true}
