n_timesteps: 160000
policy: MlpPolicy
n_envs: 4
learning_rate: lin_2e-3
final_noise_std: 0.33
