# MADDPG's defaults were tuned on Tennis. For an env in which episodes are slow, see maddpg_few_episodes.yml.
sb3_arena/Tennis-v0:
  policy: MlpPolicy
  n_timesteps: 160000
  n_envs: 4
  learning_rate: lin_2e-3
  final_noise_std: 0.33  # Keeps faults and fresh serves coming once the rallies are long.

# The Udacity build, as in: --env unity:Tennis_Linux/Tennis.x86_64. Here n_envs counts players.
unity:Tennis:
  policy: MlpPolicy
  n_timesteps: 50000
  n_envs: 1
  team_reward: true
  env_kwargs:
    agents_per_match: 2
    match_score: max
    symmetry: {agents: [1, 0]}
    no_graphics: true

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 10000
  n_envs: 4
  updates_per_step: 0.5
  symmetry:
    observation_signs: [1, -1, -1]
    action_signs: [-1]
  policy_kwargs:
    net_arch: [64, 64]
    action_layer: 0

pettingzoo:mpe2.simple_spread_v4:
  policy: MlpPolicy
  n_timesteps: 30000
  n_envs: 4
  env_kwargs:
    continuous_actions: true
    score: mean
  shared_actor: true
  team_reward: true
  gamma: 0.9
  learning_starts: 1000
  updates_per_step: 0.5
  opening_updates: 0
  noise_half_life: 5000
  # An observation is seven (x, y) pairs (velocity, position, three landmarks, two other agents) and four unused
  # values. An action is: stay, left, right, down, up.
  symmetry:
    - observation_signs: [-1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, 1, 1, 1, 1]  # Left for right
      actions: [0, 2, 1, 3, 4]
    - observation_signs: [1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, 1, 1, 1]  # Up for down
      actions: [0, 1, 2, 4, 3]
    - observations: [1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 14, 15, 16, 17]  # x for y
      actions: [0, 3, 4, 1, 2]
    - observations: [0, 1, 2, 3, 6, 7, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17]  # One landmark for another
    - observations: [0, 1, 2, 3, 4, 5, 8, 9, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17]
  policy_kwargs:
    action_layer: 0
