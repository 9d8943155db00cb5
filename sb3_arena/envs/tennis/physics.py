"""The rules of Tennis, for any number of matches at once.

    bodies      (n, 3, 4) float64   racket A, racket B and the ball: x, y, vx, vy on the court, with A at negative x
    last_hits   (n,) int8           A, B or NOBODY
    frames      (n, 2, 24) float32  what each agent observes: 3 frames of 8 values, oldest first

The constants are those of the Unity scene. Contacts follow PhysX: sequential impulses, with no friction.
"""

import math

import numpy as np

from sb3_arena.common.compiled import compiled

A, B, BALL, COURT = range(4)
NOBODY = -1
X, Y, VX, VY = range(4)
FRAME_SIZE, N_FRAMES = 8, 3

TICK, TICKS_PER_STEP, MAX_STEPS = 0.02, 5, 1001
GRAVITY = 9.81
FLOOR, WALL = -3.25, 12.27
NET_HALF_WIDTH, NET_TOP, ZONE_TOP = 0.05, -1.0, 9.0
BALL_RADIUS, BALL_TOP_SPEED = 0.5, 9.0
RUN_SPEED, JUMP_SPEED, JUMP_FROM_BELOW, NEAREST_TO_NET = 30.0, 7.0, -1.5, 1.0
CROSSING_REWARD, FAULT_REWARD = 0.1, -0.01

# A racket is a tilted box whose centre lies behind its reported position, along its axis.
AXIS_X, AXIS_Y = math.cos(math.radians(55)), math.sin(math.radians(55))
HALF_DEPTH, HALF_WIDTH, CENTRE_BEHIND = 0.55, 0.9375, 0.5
RACKET_REST = FLOOR + (CENTRE_BEHIND + HALF_DEPTH) * AXIS_Y + HALF_WIDTH * AXIS_X
BACK_STOP = WALL - (CENTRE_BEHIND + HALF_DEPTH) * AXIS_X - HALF_WIDTH * AXIS_Y

INVERSE_MASS = (1 / 4, 1 / 4, 1 / 0.75, 0.0)
CONTACT_MARGIN, BOUNCE_ABOVE, PUSH_OUT_SHARE, SOLVER_ITERATIONS = 0.02, 2.0, 0.8, 12
# The columns of a contact. Its normal points from OTHER to BODY, and the two must part at SPEED or faster.
BODY, OTHER, NORMAL_X, NORMAL_Y, SPEED, PUSH_OUT, IMPULSE = range(7)


def serve(rng: np.random.Generator, n: int) -> np.ndarray:
    """The bodies at the start of `n` rallies. `last_hits` must go back to NOBODY with them."""
    return _place(rng.random((n, 4)))


@compiled
def _place(draws: np.ndarray) -> np.ndarray:
    bodies = np.zeros((len(draws), 3, 4))
    for match in range(len(draws)):
        for body, side, height in (A, -1, -1.5), (B, 1, -1.5), (BALL, -1 if draws[match, 3] < 0.5 else 1, 6.0):
            bodies[match, body, X], bodies[match, body, Y] = side * (6 + 2 * draws[match, body]), height
    return bodies


@compiled
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@compiled
def _forward(agent: int) -> float:
    """The sign of the direction from an agent to the net."""
    return 1.0 if agent == A else -1.0


@compiled
def _racket_to_ball(x: float, y: float) -> tuple[float, float, float]:
    """The gap and the normal from a racket to a ball at (x, y) from it, in that racket's frame."""
    along, across = x * AXIS_X + y * AXIS_Y + CENTRE_BEHIND, y * AXIS_X - x * AXIS_Y
    past_face, past_edge = abs(along) - HALF_DEPTH, abs(across) - HALF_WIDTH
    if past_face > 0 and past_edge > 0:
        distance = math.sqrt(past_face**2 + past_edge**2)
        out, sideways = past_face / distance, past_edge / distance
    elif past_face > past_edge:
        distance, out, sideways = past_face, 1.0, 0.0
    else:
        distance, out, sideways = past_edge, 0.0, 1.0
    out, sideways = math.copysign(out, along), math.copysign(sideways, across)
    return distance - BALL_RADIUS, out * AXIS_X - sideways * AXIS_Y, out * AXIS_Y + sideways * AXIS_X


@compiled
def _contact(body: int, other: int, normal_x: float, normal_y: float, gap: float, closing: float) -> tuple[float, ...]:
    """A fast contact bounces. A slow one may just close its gap, and overlap is pushed out without adding speed."""
    if closing > BOUNCE_ABOVE and closing * TICK > gap:
        speed, push_out = closing, 0.0
    else:
        speed, push_out = -max(gap, 0.0) / TICK, PUSH_OUT_SHARE * max(-gap, 0.0) / TICK
    return float(body), float(other), normal_x, normal_y, speed, push_out, 0.0


@compiled
def _solve(velocities: np.ndarray, contacts: np.ndarray, n_contacts: int, push_out: bool) -> None:
    """Change `velocities` (4, 2), by impulses that only ever push, until each contact parts fast enough."""
    for i in range(n_contacts):
        contacts[i, IMPULSE] = 0
    for _ in range(SOLVER_ITERATIONS):
        settled = True
        for i in range(n_contacts):
            body, other = int(contacts[i, BODY]), int(contacts[i, OTHER])
            shortfall = contacts[i, SPEED] + push_out * contacts[i, PUSH_OUT]
            for axis in X, Y:
                shortfall -= (velocities[body, axis] - velocities[other, axis]) * contacts[i, NORMAL_X + axis]
            impulse = max(shortfall / (INVERSE_MASS[body] + INVERSE_MASS[other]), -contacts[i, IMPULSE])
            contacts[i, IMPULSE] += impulse
            for axis in X, Y:
                velocities[body, axis] += impulse * INVERSE_MASS[body] * contacts[i, NORMAL_X + axis]
                velocities[other, axis] -= impulse * INVERSE_MASS[other] * contacts[i, NORMAL_X + axis]
            settled &= abs(impulse) < 1e-12
        if settled:
            break


@compiled
def _move(bodies: np.ndarray, contacts: np.ndarray, velocities: np.ndarray) -> int:
    """One tick of one match, with the other two arguments as scratch space. Returns who touched the ball."""
    n_contacts, toucher = 0, NOBODY
    for agent in A, B:
        forward = _forward(agent)
        x, y = bodies[BALL, X] - bodies[agent, X], bodies[BALL, Y] - bodies[agent, Y]
        gap, normal_x, normal_y = _racket_to_ball(forward * x, y)
        normal_x *= forward
        closing = (bodies[agent, VX] - bodies[BALL, VX]) * normal_x + (bodies[agent, VY] - bodies[BALL, VY]) * normal_y
        toucher = agent if gap < CONTACT_MARGIN else toucher
        for body, other, towards_x, towards_y, distance, speed in (
            (BALL, agent, normal_x, normal_y, gap, closing),
            (agent, COURT, 0.0, 1.0, bodies[agent, Y] - RACKET_REST, 0.0),
            (agent, COURT, forward, 0.0, forward * bodies[agent, X] + BACK_STOP, 0.0),
        ):
            if distance < CONTACT_MARGIN:
                for column, value in enumerate(_contact(body, other, towards_x, towards_y, distance, speed)):
                    contacts[n_contacts, column] = value
                n_contacts += 1

    # Solved twice: the bodies move with the push-out, and keep the velocities found without it.
    for push_out in True, False:
        for body in A, B, BALL:
            velocities[body, X], velocities[body, Y] = bodies[body, VX], bodies[body, VY] - GRAVITY * TICK
        _solve(velocities, contacts, n_contacts, push_out)
        for body in A, B, BALL:
            for axis in X, Y:
                if push_out:
                    bodies[body, axis] += velocities[body, axis] * TICK
                else:
                    bodies[body, VX + axis] = velocities[body, axis]
    return toucher


@compiled
def _at_fault(x: float, y: float, last_hit: int) -> int:
    """Who pays for a ball at (x, y), if it touches the court."""
    reach = BALL_RADIUS + CONTACT_MARGIN
    if y - FLOOR < reach:
        return A if x < 0 else B
    in_net = max(abs(x) - NET_HALF_WIDTH, 0.0) ** 2 + max(y - NET_TOP, 0.0) ** 2 < reach**2
    if in_net or WALL - abs(x) < reach:
        return A if last_hit == A else B
    return NOBODY


@compiled
def _over_net(x: float, y: float) -> bool:
    return abs(x) <= BALL_RADIUS and NET_TOP <= y <= ZONE_TOP


@compiled
def step(all_bodies: np.ndarray, last_hits: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Play one step in place, given actions (n, 2, 2). Returns rewards (n, 2) and which matches ended in a fault."""
    for value in actions.flat:
        if math.isnan(value):
            raise FloatingPointError("NaN in the actions given to Tennis. Check the policy's weights.")
    rewards, faults = np.zeros((len(all_bodies), 2), np.float32), np.zeros(len(all_bodies), np.bool_)
    contacts, velocities = np.zeros((6, 7)), np.zeros((4, 2))
    for match, bodies in enumerate(all_bodies):
        for _ in range(TICKS_PER_STEP):
            for agent in A, B:
                forward = _forward(agent)
                bodies[agent, X] = forward * min(forward * bodies[agent, X], -NEAREST_TO_NET)
                bodies[agent, VX] = forward * RUN_SPEED * _clip(actions[match, agent, 0], 1.0)
                if actions[match, agent, 1] > 0.5 and bodies[agent, Y] < JUMP_FROM_BELOW:
                    bodies[agent, VY] = JUMP_SPEED
            was_over_net = _over_net(bodies[BALL, X], bodies[BALL, Y])
            toucher = _move(bodies, contacts, velocities)
            for axis in VX, VY:
                bodies[BALL, axis] = _clip(bodies[BALL, axis], BALL_TOP_SPEED)

            if toucher != NOBODY:
                last_hits[match] = toucher
            if was_over_net and not _over_net(bodies[BALL, X], bodies[BALL, Y]):
                rewards[match, A if last_hits[match] == A else B] += CROSSING_REWARD
                last_hits[match] = A  # Whoever hit it, as in Unity: so A pays for any ball that crosses and goes out.
            loser = _at_fault(bodies[BALL, X], bodies[BALL, Y], last_hits[match])
            if loser != NOBODY:
                rewards[match, loser] += FAULT_REWARD
                rewards[match, 1 - loser] = 0
                faults[match] = True
                break
    return rewards, faults


@compiled
def observe(bodies: np.ndarray, frames: np.ndarray, ball_velocity: bool = False) -> None:
    """Drop each agent's oldest frame and add the present one, with x counted towards the net.

    The Udacity build repeats the racket's velocity where the ball's should be. `ball_velocity` mends that.
    """
    newest = (N_FRAMES - 1) * FRAME_SIZE
    for match in range(len(bodies)):
        for agent in A, B:
            for i in range(newest):
                frames[match, agent, i] = frames[match, agent, i + FRAME_SIZE]
            for i in range(FRAME_SIZE):
                body = BALL if i >= 4 and (ball_velocity or i < 6) else agent
                frames[match, agent, newest + i] = bodies[match, body, i % 4] * (1.0 if i % 2 else _forward(agent))
