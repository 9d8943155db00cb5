"""The settings of a run that are not part of its config: one field for each flag of ``train``."""

from dataclasses import dataclass, field
from typing import Any

from sb3_arena.common.checks import check_count, check_number

#: The most episodes that one evaluation or recording may have.
MAX_EPISODES = 1_000_000
MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """Frequencies are in timesteps, whatever the number of envs. None means automatic, and 0 or less never."""

    seed: int = -1
    log_folder: str = "logs"
    trained_agent: str | None = None
    gym_packages: list[str] = field(default_factory=list)
    vec_env: str = "dummy"
    device: str = "auto"
    num_threads: int = -1
    eval_freq: int | None = None
    eval_episodes: int | None = None
    n_eval_envs: int | None = None
    eval_env_kwargs: dict[str, Any] | None = None
    target_score: float | None = None
    save_freq: int = -1
    checkpoint_seconds: float = 30.0
    save_replay_buffer: bool = False
    tensorboard_log: str | None = None
    log_interval: int = -1
    verbose: int = 1
    progress: bool = False
    track: bool = False
    wandb_project_name: str = "sb3"
    wandb_entity: str | None = None

    def __post_init__(self) -> None:
        check_count("--seed", self.seed, least=-1)
        check_number("--seed", self.seed, below=2**32)
        check_number("--checkpoint-seconds", self.checkpoint_seconds, least=0)
        check_count("--num-threads", self.num_threads, least=-1, most=MAX_THREADS)
        if self.log_interval == 0:
            raise ValueError("--log-interval cannot be 0. Use -2 for no logging.")
        if self.eval_episodes is not None:
            check_count("--eval-episodes", self.eval_episodes, most=MAX_EPISODES)
        if self.n_eval_envs is not None:
            check_count("n_eval_envs", self.n_eval_envs)
        if self.target_score is not None:
            check_number("--target-score", self.target_score)
            if not self.evaluates:
                raise ValueError("--target-score is judged by evaluations, so --eval-freq must be above 0.")

    @property
    def evaluates(self) -> bool:
        return self.eval_freq is None or self.eval_freq > 0
