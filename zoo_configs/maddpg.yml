# The class's own defaults. For Tennis where episodes are slow, see maddpg_few_episodes.yml.
default:
  n_timesteps: 200000
  n_envs: 1

# These need no settings of their own. Four envs share the cost of choosing actions.
LunarLanderContinuous-v3:
  n_timesteps: 80000
  n_envs: 4

Hopper-v5:
  n_timesteps: 200000
  n_envs: 4

HalfCheetah-v5:
  n_timesteps: 120000
  n_envs: 4

BipedalWalker-v3:
  n_timesteps: 300000
  n_envs: 4

# Updates go to the serve while it still fails, and are few once the rallies are long.
sb3_arena/Tennis-v0: &tennis
  n_timesteps: 100000
  n_envs: 4
  learning_starts: 300
  n_steps: 4
  batch_size: 96
  pessimism: 1
  updates_per_step: 0.1
  opening_updates: 10
  opening_share: 0.4
  noise_std: 0.6
  final_noise_std: 0.18
  noise_half_life: 2000

# The critic of Udacity's course, which `export --format udacity` can write. In a longer run it scores less.
sb3_arena/Tennis-v0 until solved: &course
  <<: *tennis
  policy_kwargs: {action_layer: 1, layer_norm: false}

# The Udacity build, as in: --env unity:Tennis_Linux/Tennis.x86_64. Here n_envs counts players.
unity:Tennis:
  <<: *course
  n_timesteps: 50000
  n_envs: 1
  opening_updates: 25  # A step of Unity costs more than an update.
  team_reward: true
  env_kwargs:
    agents_per_match: 2
    match_score: max
    symmetry: {agents: [1, 0]}
    no_graphics: true

# These were not tuned on real Unity. Each of Reacher's twenty arms is a parallel env.
unity:Reacher: &reacher
  n_timesteps: 4000000
  n_envs: 1
  learning_rate: 1.0e-3
  learning_starts: 20000
  updates_per_step: 0.05
  noise_half_life: 200000
  env_kwargs: {no_graphics: true}
  policy_kwargs: {net_arch: [128, 128], action_layer: 1, layer_norm: false}

# Both builds are called Reacher. This section serves the one with one arm, in a folder called Reacher_One.
unity:Reacher_One:
  <<: *reacher
  n_timesteps: 600000
  learning_starts: 5000
  updates_per_step: 0.5
  noise_half_life: 40000

unity:3DBall:
  n_timesteps: 200000
  n_envs: 1
  updates_per_step: 0.1
  env_kwargs: {no_graphics: true}

# Any other scene. Agents that Unity has in one group, or in opposing teams, are trained as a match.
unity:
  n_timesteps: 200000
  n_envs: 1
  shared_actor: true  # As in Unity, where a behaviour has one model.
  env_kwargs: {agents_per_match: auto}

Pendulum-v1:
  n_timesteps: 10000
  n_envs: 4
  updates_per_step: 0.5
  symmetry:
    observation_signs: [1, -1, -1]
    action_signs: [-1]

pettingzoo:mpe2.simple_spread_v4:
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
  n_steps: 3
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
    net_arch: [128, 128]
