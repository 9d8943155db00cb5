"""Training from RL Zoo style configs, and what one does with a run afterwards."""

from typing import TYPE_CHECKING

from sb3_arena.common.lazy import lazy_names

if TYPE_CHECKING:
    from sb3_arena.zoo.configs.config import Config as Config
    from sb3_arena.zoo.configs.config import load_config as load_config
    from sb3_arena.zoo.runs.agent import load_agent as load_agent
    from sb3_arena.zoo.runs.evaluation import evaluate as evaluate
    from sb3_arena.zoo.runs.experiment import Experiment as Experiment
    from sb3_arena.zoo.runs.training import resume as resume
    from sb3_arena.zoo.runs.training import train as train

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "Config": "sb3_arena.zoo.configs.config",
        "Experiment": "sb3_arena.zoo.runs.experiment",
        "evaluate": "sb3_arena.zoo.runs.evaluation",
        "load_agent": "sb3_arena.zoo.runs.agent",
        "load_config": "sb3_arena.zoo.configs.config",
        "resume": "sb3_arena.zoo.runs.training",
        "train": "sb3_arena.zoo.runs.training",
    },
)
