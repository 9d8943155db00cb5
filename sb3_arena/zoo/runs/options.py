"""The settings of a run that are not part of its config: one field for each flag of ``train``."""

from dataclasses import dataclass, field
from typing import Any

from sb3_arena.common.checks import check_count, check_number

#: The most episodes that one evaluation or recording may have.
MAX_EPISODES = 1_000_000
MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """The flags of ``train``. Frequencies are in timesteps, whatever the number of envs, and 0 or less is never.

    :param seed: decides the run. -1 draws one, which is recorded.
    :param log_folder: the run's folder is made in its subfolder for the algorithm.
    :param trained_agent: a model file or a run to start from.
    :param gym_packages: modules to import, which register envs.
    :param vec_env: "dummy" steps the parallel envs in this process, and "subproc" each in one of its own.
    :param device: torch's device: "auto", "cpu" or "cuda".
    :param num_threads: torch's threads, and the most workers that CEM gets. -1 is one for each core.
    :param eval_freq: the timesteps between evaluations. None is 20 in a run, or fewer if they are costly.
    :param eval_episodes: the episodes in each evaluation. None is as many as the noise needs.
    :param n_eval_envs: parallel envs for evaluation. None is as many as make it quicker.
    :param eval_env_kwargs: arguments of the env that differ in evaluation.
    :param target_score: stop at the first evaluation whose mean reaches it.
    :param until_solved: stop once the last 100 training episodes average this. True is the env's own threshold.
    :param save_freq: how often to keep a numbered model.
    :param checkpoint_seconds: the time between checkpoints.
    :param save_replay_buffer: also write ``replay_buffer.pkl`` at the end.
    :param tensorboard_log: a folder for TensorBoard's logs.
    :param log_interval: as the algorithm's ``learn`` counts it. -1 is its default, and -2 never.
    :param verbose: 0 prints nothing, 1 progress and the result, and 2 SB3's tables of metrics.
    :param progress: show progress at any ``verbose``.
    :param track: log to Weights & Biases.
    :param wandb_project_name: the project there.
    :param wandb_entity: the user or team there. None is the account's default.
    """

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
    until_solved: bool | float = False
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
        if not isinstance(self.until_solved, bool):
            check_number("--until-solved", self.until_solved)
        if self.target_score is not None:
            check_number("--target-score", self.target_score)
            if not self.evaluates:
                raise ValueError("--target-score is judged by evaluations, so --eval-freq must be above 0.")

    @property
    def evaluates(self) -> bool:
        return self.eval_freq is None or self.eval_freq > 0
