"""One step of each classic control task, for all parallel envs: the same equations and constants as Gymnasium's.

Each function changes `states` (n, k) in place and returns rewards (n,) and terminations (n,).
"""

import math

import numpy as np

from sb3_arena.common.compiled import compiled

Outcome = tuple[np.ndarray, np.ndarray]


@compiled
def _clip(value: float, limit: float) -> float:
    return limit if value > limit else -limit if value < -limit else value


@compiled
def _wrap(angle: float) -> float:
    return (angle + math.pi) % (2 * math.pi) - math.pi


@compiled
def _check_choices(actions: np.ndarray, n_choices: int) -> None:
    for action in actions:
        if not 0 <= action < n_choices or action != int(action):
            raise ValueError("An action is outside the env's action space.")


@compiled
def cart_pole(states: np.ndarray, actions: np.ndarray) -> Outcome:
    gravity, pole_mass, total_mass, half_pole, push, dt = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02
    _check_choices(actions, 2)
    fallen = np.empty(len(states), np.bool_)
    for env, state in enumerate(states):
        speed, angle, spin = state[1], state[2], state[3]
        sin, cos = math.sin(angle), math.cos(angle)
        drive = ((push if actions[env] == 1 else -push) + pole_mass * half_pole * spin**2 * sin) / total_mass
        spin_gain = (gravity * sin - cos * drive) / (half_pole * (4 / 3 - pole_mass * cos**2 / total_mass))
        state[0] += dt * speed
        state[1] += dt * (drive - pole_mass * half_pole * spin_gain * cos / total_mass)
        state[2] += dt * spin
        state[3] += dt * spin_gain
        fallen[env] = abs(state[0]) > 2.4 or abs(state[2]) > math.radians(12)
    return np.ones(len(states), np.float32), fallen


@compiled
def pendulum(states: np.ndarray, actions: np.ndarray, gravity: float) -> Outcome:
    dt = 0.05
    rewards = np.empty(len(states), np.float32)
    for env, state in enumerate(states):
        angle, spin, torque = state[0], state[1], _clip(actions[env, 0], 2.0)
        rewards[env] = -(_wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2)
        state[1] = _clip(spin + (1.5 * gravity * math.sin(angle) + 3 * torque) * dt, 8.0)
        state[0] += state[1] * dt
    return rewards, np.zeros(len(states), np.bool_)


@compiled
def _acrobot_rates(state: np.ndarray, torque: float, rates: np.ndarray) -> None:
    """Sutton and Barto's equations for two links of mass, length and inertia 1, written into `rates`."""
    shoulder, elbow, shoulder_spin, elbow_spin = state[0], state[1], state[2], state[3]
    gravity, sin, cos = 9.8, math.sin(elbow), math.cos(elbow)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    elbow_load = 0.5 * gravity * math.sin(shoulder + elbow)
    swing = sin * elbow_spin * (0.5 * elbow_spin + shoulder_spin)
    shoulder_load = 1.5 * gravity * math.sin(shoulder) + elbow_load - swing
    elbow_force = torque + coupling / inertia * shoulder_load - 0.5 * shoulder_spin**2 * sin - elbow_load
    rates[0], rates[1] = shoulder_spin, elbow_spin
    rates[3] = elbow_force / (1.25 - coupling**2 / inertia)
    rates[2] = -(coupling * rates[3] + shoulder_load) / inertia


@compiled
def acrobot(states: np.ndarray, actions: np.ndarray) -> Outcome:
    dt = 0.2
    _check_choices(actions, 3)
    rewards, is_up = np.empty(len(states), np.float32), np.empty(len(states), np.bool_)
    rates, probe, change = np.zeros(4), np.zeros(4), np.zeros(4)
    for env, state in enumerate(states):
        change[:] = 0
        for reach, weight in (0.0, 1.0), (0.5, 2.0), (0.5, 2.0), (1.0, 1.0):  # Fourth-order Runge-Kutta
            for i in range(4):
                probe[i] = state[i] + reach * dt * rates[i]
            _acrobot_rates(probe, actions[env] - 1.0, rates)
            for i in range(4):
                change[i] += weight * dt / 6 * rates[i]
        state[0], state[1] = _wrap(state[0] + change[0]), _wrap(state[1] + change[1])
        state[2], state[3] = _clip(state[2] + change[2], 4 * math.pi), _clip(state[3] + change[3], 9 * math.pi)
        is_up[env] = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
        rewards[env] = 0 if is_up[env] else -1
    return rewards, is_up


@compiled
def _drive(state: np.ndarray, force: float, goal: float) -> bool:
    left_wall, right_wall = -1.2, 0.6
    speed = _clip(state[1] + force - 0.0025 * math.cos(3 * state[0]), 0.07)
    state[0] = min(max(state[0] + speed, left_wall), right_wall)
    state[1] = 0 if state[0] == left_wall and speed < 0 else speed
    return state[0] >= goal and state[1] >= 0


@compiled
def mountain_car(states: np.ndarray, actions: np.ndarray) -> Outcome:
    _check_choices(actions, 3)
    arrived = np.empty(len(states), np.bool_)
    for env, state in enumerate(states):
        arrived[env] = _drive(state, (actions[env] - 1.0) * 0.001, 0.5)
    return np.full(len(states), -1, np.float32), arrived


@compiled
def mountain_car_continuous(states: np.ndarray, actions: np.ndarray) -> Outcome:
    rewards, arrived = np.empty(len(states), np.float32), np.empty(len(states), np.bool_)
    for env, state in enumerate(states):
        arrived[env] = _drive(state, _clip(actions[env, 0], 1.0) * 0.0015, 0.45)
        rewards[env] = 100 * arrived[env] - 0.1 * actions[env, 0] ** 2
    return rewards, arrived


@compiled
def observe_angles(states: np.ndarray, n_angles: int) -> np.ndarray:
    """Replace each of the first `n_angles` values by its cosine and sine."""
    observations = np.empty((len(states), states.shape[1] + n_angles), np.float32)
    for env, state in enumerate(states):
        for i, value in enumerate(state):
            if i < n_angles:
                observations[env, 2 * i], observations[env, 2 * i + 1] = math.cos(value), math.sin(value)
            else:
                observations[env, n_angles + i] = value
    return observations
