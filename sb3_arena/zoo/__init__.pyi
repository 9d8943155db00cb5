from .configs.config import Config as Config
from .configs.config import load_config as load_config
from .runs.agent import load_agent as load_agent
from .runs.evaluation import evaluate as evaluate
from .runs.experiment import Experiment as Experiment
from .runs.training import resume as resume
from .runs.training import train as train
