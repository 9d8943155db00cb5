# Tennis in few episodes, for when the env is slower than the updates: sb3-arena train ... -conf maddpg_few_episodes
# A local critic has half the inputs and learns from both agents' views of each step, so flipping would add nothing.
sb3_arena/Tennis-v0: &tennis
  policy: MlpPolicy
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

unity:Tennis:
  <<: *tennis
  env_kwargs:
    agents_per_match: 2
    match_score: max
    no_graphics: true
