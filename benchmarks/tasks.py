"""The suite's tasks."""

from benchmarks.race import Task

TASKS = {
    task.env_id: task
    for task in [
        Task("LunarLander-v3", 200, near=50, deviation=100, cap=90),
        Task("LunarLanderContinuous-v3", 200, near=50, deviation=100, cap=80),
        Task("Swimmer-v5", 300, near=200, deviation=20, cap=40),
        Task("Hopper-v5", 2000, near=1100, deviation=500, cap=130),
        Task("HalfCheetah-v5", 3000, near=2000, deviation=400, cap=170),
        Task("BipedalWalker-v3", 250, near=100, deviation=100, cap=150),
    ]
}

# No default was chosen on these. Their scores were fixed beforehand: InvertedPendulum's is Gymnasium's, and Pusher's
# and Ant's lie well above holding still. For our own envs, here and below, it is 95% of the way from random play to
# the env's rule of thumb.
UNSEEN_TASKS = {
    task.env_id: task
    for task in [
        Task("InvertedPendulum-v5", 950, near=300, deviation=150, cap=25),
        Task("Pusher-v5", -40, near=-55, deviation=8, cap=25, n_episodes=50),
        Task("Ant-v5", 1500, near=1100, deviation=500, cap=45),
        Task("benchmarks.own_envs:Greenhouse-v0", -134, near=-250, deviation=60, cap=25, n_episodes=100),
        Task("benchmarks.own_envs:Workshop-v0", 482, near=400, deviation=80, cap=25, n_episodes=200),
    ]
}

# Defaults may be chosen on these too. No peer is raced on them.
FURTHER_TASKS = {
    task.env_id: task
    for task in [
        Task("InvertedDoublePendulum-v5", 9100, near=3000, deviation=1000, cap=25),
        Task("Reacher-v5", -6, near=-12, deviation=3, cap=25, n_episodes=100),
        Task("Walker2d-v5", 2000, near=1100, deviation=500, cap=45),
        Task("FrozenLake8x8-v1", 0.8, near=0.4, deviation=0.5, cap=25, n_episodes=300),
        Task("benchmarks.own_envs:Shop-v0", 13_600, near=11_000, deviation=1500, cap=25, n_episodes=200),
        Task("benchmarks.own_envs:Ferry-v0", -8.6, near=-15, deviation=5, cap=25, n_episodes=100),
    ]
}

# Their scores lie close to the best possible, so 20 episodes would pass a poor policy by luck.
SMALL_TASKS = {
    task.env_id: task
    for task in [
        Task("FrozenLake-v1", 0.7, near=0.4, deviation=0.5, cap=20, n_episodes=500),
        Task("CliffWalking-v1", -17, near=-50, deviation=5, cap=20),
        Task("Blackjack-v1", -0.06, near=-0.15, deviation=1.5, cap=20, n_episodes=20_000),
        Task("Taxi-v4", 7, near=-50, deviation=10, cap=20, n_episodes=200),
        Task("Pendulum-v1", -200, near=-400, deviation=150, cap=20, n_episodes=100),
        Task("Acrobot-v1", -100, near=-150, deviation=50, cap=20, n_episodes=100),
    ]
}
