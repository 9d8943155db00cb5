learning_rate: {low: 0.003, high: 0.025, log: true}
gamma: {low: 0.95, high: 0.995}
episode_decay: {low: 0.8, high: 0.96}
gae_lambda: {low: 0.8, high: 1}
clip_range: {low: 0.15, high: 0.6, log: true}
