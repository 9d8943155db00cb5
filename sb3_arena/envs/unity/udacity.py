"""The builds of Udacity's Deep Reinforcement Learning course, known by their brains, and the course's rules."""

from collections.abc import Mapping

from sb3_arena.envs.unity.scene import Behavior

_BRAINS = {
    "Tennis": {"TennisBrain": Behavior(((24,),), 2, ())},
    "Banana": {"BananaBrain": Behavior(((37,),), 0, (4,))},
    "Reacher": {"ReacherBrain": Behavior(((33,),), 4, ())},
}
#: A project is solved when the mean score of 100 episodes reaches this. In Tennis an episode scores the better agent's
#: total, and in Reacher the mean over its arms.
THRESHOLDS = {"Tennis": 0.5, "Banana": 13.0, "Reacher": 30.0}
SCORE_RULES = {"Tennis": "max", "Reacher": "mean"}


def project_of(behaviors: Mapping[str, Behavior]) -> str:
    """The name of the course's build that has these behaviours, or else an empty one."""
    return next((name for name, brains in _BRAINS.items() if brains == behaviors), "")
