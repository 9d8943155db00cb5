# steps_growth sizes the updates. Searching n_episodes would turn it off in every trial.
default:
  learning_rate: {low: 0.0005, high: 0.02, log: true}
  gamma: {low: 0.9, high: 0.999}
  steps_growth: {low: 0.2, high: 4, log: true}
  target_kl: {low: 0.01, high: 0.15, log: true}
  episode_decay: {low: 0.5, high: 0.96}
  gae_lambda: [auto, 0.7, 0.85, 0.95, 1]
  clip_range: {low: 0.1, high: 0.8, log: true}
  ent_coef: [0, 0.001, 0.01]
  policy_kwargs.net_arch: [[32], [64], [32, 32], [64, 64]]

# Its config updates after each episode, with no bound on the step.
CartPole-v1:
  learning_rate: {low: 0.0005, high: 0.05, log: true}
  gamma: {low: 0.9, high: 0.999}
  n_episodes: {low: 1, high: 16, log: true}
  episode_decay: {low: 0.5, high: 0.96}
  gae_lambda: {low: 0.5, high: 1}
  clip_range: {low: 0.1, high: 0.8, log: true}
  ent_coef: [0, 0.001, 0.01]
  policy_kwargs.net_arch: [[32], [64], [32, 32], [64, 64]]

# Here an episode is a rally.
sb3_arena/Pong-v0: &pong
  learning_rate: {low: 0.002, high: 0.008, log: true}
  gamma: {low: 0.97, high: 0.995}
  n_episodes: {low: 4, high: 24, log: true}
  episode_decay: {low: 0.8, high: 0.94}
  gae_lambda: {low: 0.7, high: 0.95}
  clip_range: {low: 0.15, high: 0.6, log: true}
  ent_coef: {low: 0.002, high: 0.02, log: true}
  batch_size: [256, 512, 1024]

atari: *pong
