# Tennis in few episodes, for when the env is slower than the updates: sb3-arena train ... -conf maddpg_few_episodes
# A local critic has half the inputs and learns from both agents' views of each step, so flipping would add nothing.
sb3_arena/Tennis-v0: &tennis
  n_timesteps: 30000
  n_envs: 1
  critic: local
  shared_actor: true
  team_reward: false
  symmetry: null
  learning_starts: 200
  batch_size: 64
  updates_per_step: 0.25
  opening_updates: 40
  learning_rate: 3.0e-3
  critic_learning_rate: 2.0e-3
  tau: 0.1
  reward_scale: 20
  gamma: 0.98
  n_steps: 3
  opening_share: 0.5
  noise_std: 0.6
  final_noise_std: 0.18
  noise_half_life: 1000
  target_policy_noise: 0
  decay_after: null
  policy_kwargs:
    net_arch: [128, 128]
    action_layer: 1
    n_critics: 1
    layer_norm: false

unity:Tennis:
  <<: *tennis
  env_kwargs:
    agents_per_match: 2
    match_score: max
    no_graphics: true
