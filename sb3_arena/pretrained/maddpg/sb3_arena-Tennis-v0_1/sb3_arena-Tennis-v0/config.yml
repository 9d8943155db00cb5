n_timesteps: 100000
n_envs: 4
learning_starts: 300
n_steps: 4
batch_size: 96
pessimism: 1.0
updates_per_step: 0.1
opening_updates: 10
opening_share: 0.4
noise_std: 0.6
final_noise_std: 0.18
noise_half_life: 2000.0
policy_kwargs:
  action_layer: 1
  layer_norm: false
