"""The zoo's run folder: where each file lies, how one is made, and how one is found."""

import glob
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_arena.common.checks import unknown_name
from sb3_arena.common.files import atomic_write
from sb3_arena.common.shell import shell_command
from sb3_arena.zoo.configs.env_ids import folder_name
from sb3_arena.zoo.configs.yaml_file import read_yaml, write_yaml

FORMAT_VERSION = 3
PRETRAINED = Path(__file__).parents[2] / "pretrained"

Folders = str | Path | Iterable[str | Path]
Names = str | Iterable[str]


@dataclass(frozen=True)
class RunFolder:
    """``<log folder>/<algo>/<name>_<number>``, where ``name`` stands for the env."""

    path: Path
    name: str

    @classmethod
    def create(cls, log_folder: str | Path, algo: str, env_id: str) -> "RunFolder":
        """A new, empty one."""
        name = folder_name(env_id)
        return cls(claim_numbered_folder(Path(log_folder, algo), name), name)

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """An existing run, which may have been moved or renamed."""
        path = Path(path)
        if not path.exists():
            others = [run.path for run in runs_under(path.parent) or runs_under("logs")]
            raise unknown_name("run", str(path), others) if others else ValueError(f"There is no run folder {path}.")
        found = sorted(path.glob("*/args.yml"))
        if not found:
            raise ValueError(f"{path} is not a run folder, which looks like logs/cem/CartPole-v1_1.")
        return cls(path, found[0].parent.name)

    @property
    def final_model(self) -> Path:
        return self.path / f"{self.name}.zip"

    @property
    def best_model(self) -> Path:
        return self.path / "best_model.zip"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.zip"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations.npz"

    @property
    def episodes(self) -> Path:
        return self.path / "0.monitor.csv"

    @property
    def settings(self) -> Path:
        return self.path / self.name

    def numbered_model(self, timesteps: int) -> Path:
        return self.path / f"rl_model_{timesteps}_steps.zip"

    def numbered_models(self) -> dict[int, Path]:
        """Those that ``--save-freq`` kept, by timestep and in order."""
        names = (re.fullmatch(r"rl_model_(\d+)_steps\.zip", path.name) for path in self.path.iterdir())
        return {step: self.numbered_model(step) for step in sorted(int(name[1]) for name in names if name)}

    def pick_model(self, best: bool = False, timesteps: int | None = None, last_checkpoint: bool = False) -> Path:
        """The final model unless another is asked for. A run that has not finished gives its latest."""
        numbered = self.numbered_models()
        if timesteps is not None:
            if timesteps not in numbered:
                raise ValueError(f"{self.path} has no model from step {timesteps}. It has: {[*numbered] or 'none'}.")
            return numbered[timesteps]
        if best:
            choices = [self.best_model]
        elif last_checkpoint:
            choices = [*[*numbered.values()][-1:], self.checkpoint]
        else:  # A checkpoint that is further on than the final model comes from a resume that has not finished.
            choices = [latest_of([self.final_model, self.checkpoint]) or self.latest_model() or self.final_model]
        for path in choices:
            if path.is_file():
                return path
        raise ValueError(f"{self.path} has no {choices[0].name}.")

    def latest_model(self) -> Path | None:
        """The model of any kind that has trained longest."""
        return latest_of([self.checkpoint, self.final_model, self.best_model, *self.numbered_models().values()])

    def is_finished(self) -> bool:
        """Whether it has a final model, and has not been resumed beyond that since."""
        return latest_of([self.final_model, self.checkpoint]) == self.final_model

    def started(self) -> float:
        """When the run began, by its own records. The dates of files do not survive copying."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return float(read_yaml(self.settings / "args.yml")["started"])
        with suppress(OSError, ValueError), self.episodes.open(encoding="utf-8", errors="replace") as file:
            return float(match[1]) if (match := re.search(r"t_start\W+([\d.]+)", file.readline(1000))) else 0.0
        return 0.0

    def write_settings(self, config: dict[str, Any], arguments: dict[str, Any]) -> None:
        if not (self.settings / "command.txt").exists():
            with atomic_write(self.settings / "command.txt") as file:
                program = "sb3-arena" if Path(sys.argv[0]).stem in ("sb3-arena", "__main__") else sys.argv[0]
                file.write(shell_command([program, *sys.argv[1:]]).encode(errors="surrogateescape") + b"\n")
        write_yaml(self.settings / "config.yml", config)
        arguments = {**arguments, "started": self.started() or time.time()}
        if (self.settings / "args.yml").exists() and (first := self.first_format()) != FORMAT_VERSION:
            arguments["first_format"] = first
        # Written last, since it marks the folder as a run. rl_zoo3 needs the env_kwargs key; ours are in the config.
        write_yaml(self.settings / "args.yml", {"format_version": FORMAT_VERSION, **arguments, "env_kwargs": None})

    def read_arguments(self) -> dict[str, Any]:
        path = self.settings / "args.yml"
        arguments = read_yaml(path)
        version = arguments.get("format_version", 0)
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format {version}, and we read up to {FORMAT_VERSION}. Upgrade sb3_arena."
            )
        if not all(isinstance(arguments.get(key), str) for key in ("algo", "env")):
            raise ValueError(f"{path} is damaged: it should name the run's algo and env.")
        return arguments

    def first_format(self) -> int:
        """The format that the run began in, whose defaults its model keeps. It is 0 for a run of rl_zoo3's."""
        arguments = self.read_arguments()
        return arguments.get("first_format", arguments.get("format_version", 0))

    def seed(self) -> int:
        if not isinstance(seed := self.read_arguments().get("seed"), int):
            raise ValueError(f"{self.settings / 'args.yml'} is damaged: it should name the run's seed.")
        return seed

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. The system frees the lock however the process ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(f"{self.path} is being trained by another process. Stop that one first.") from None
        try:
            for left_by_a_kill in self.path.rglob(".*.partial"):
                left_by_a_kill.unlink()
            yield
        finally:
            lock.release()


def claim_numbered_folder(parent: Path, name: str) -> Path:
    """Make ``name_<the next number>``. ``mkdir`` succeeds for only one of two runs that start at once."""
    parent.mkdir(parents=True, exist_ok=True)
    number = max((_number(path) for path in parent.iterdir() if _env_name(path) == name), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            (parent / f"{name}_{number}").mkdir()
            return parent / f"{name}_{number}"


@contextmanager
def empty_parents_removed(log_folder: str | Path, algo: str) -> Iterator[None]:
    """After an error, remove the folders that were made only for runs that have been removed again."""
    new = [path for path in (Path(log_folder, algo), Path(log_folder)) if not path.exists()]
    try:
        yield
    except Exception:
        for path in new:
            with suppress(OSError):  # It is not empty.
                path.rmdir()
        raise


def resume_command(runs: Sequence[RunFolder], **flags: Any) -> str:
    """The command that resumes these runs, with any `flags` as `resume` takes them."""
    words = ["sb3-arena", "train", "--resume", *(run.path for run in runs)]
    for key, value in flags.items():
        if value is not None and value is not False and value != []:
            values = value if isinstance(value, list) else [] if value is True else [value]
            words += [f"--{key.replace('_', '-')}", *values]
    return shell_command(words)


def latest_of(models: Sequence[Path]) -> Path | None:
    """The first of these files to have trained longest. A damaged one counts as untrained, and a missing one not."""
    from sb3_arena.zoo.runs.agent_file import read_timesteps  # It needs torch, which plotting does without.

    def timesteps(path: Path) -> int:
        with suppress(ValueError):
            return read_timesteps(path)
        return -1

    return max((path for path in models if path.is_file()), key=timesteps, default=None)


def _env_name(path: Path) -> str:
    return path.name.rpartition("_")[0]


def _number(path: Path) -> int:
    number = path.name.rpartition("_")[2]
    return int(number) if number.isdecimal() else 0


def runs_under(folder: str | Path, nested: bool = False) -> list[RunFolder]:
    """The runs in a log folder or in one algorithm's folder, or the run that ``folder`` is. Oldest first.

    :param nested: also those of log folders up to two levels inside it.
    """
    files = [file for depth in range(1, 6 if nested else 4) for file in Path(folder).glob("*/" * depth + "args.yml")]
    runs = [RunFolder(file.parent.parent, file.parent.name) for file in files]
    return sorted(runs, key=lambda run: (run.started(), _number(run.path), run.path))


def holds_runs(folder: str | Path) -> bool:
    """Whether it is a folder of runs, as opposed to a run."""
    return not any(Path(folder).glob("*/args.yml")) and bool(runs_under(folder))


def as_list(one_or_more: Any) -> list[Any]:
    """A lone name or path is a list of one, and not of its letters."""
    return [one_or_more] if isinstance(one_or_more, str | Path) else list(one_or_more)


def _matching(folder: str | Path) -> Sequence[str | Path]:
    """The folders that a name with wildcards stands for, since Windows' shells do not expand them."""
    if Path(folder).exists():
        return [folder]
    return sorted(filter(runs_under, glob.glob(str(folder)))) or [folder]


def select_runs(folders: Folders, algos: Names = (), env_ids: Names = (), nested: bool = False) -> list[RunFolder]:
    """``runs_under`` each folder, narrowed to some algorithms and envs. A name that matches none is an error."""
    found: dict[Path, RunFolder] = {}
    for folder in (match for given in as_list(folders) for match in _matching(given)):
        if Path(folder).is_file():
            raise ValueError(f"{folder} is a file. Name a run's folder, or a folder of runs.")
        if not (runs := runs_under(folder, nested)):
            raise ValueError(f"There are no runs in {folder}. Make one with `sb3-arena train`, or name another folder.")
        found.update((run.path.resolve(), run) for run in runs)
    if not (runs := list(found.values())):
        raise ValueError("Name at least one run, or folder of runs.")
    filters = [
        ("env", [folder_name(env_id) for env_id in as_list(env_ids)], lambda run: run.name),
        ("algorithm", as_list(algos), lambda run: run.read_arguments()["algo"]),
    ]
    for kind, wanted, get in filters:
        if wanted:
            names = [get(run) for run in runs]
            for name in set(wanted) - set(names):
                raise ValueError(f"No run matches. {unknown_name(kind, name, names)}")
            runs = [run for run, name in zip(runs, names, strict=True) if name in wanted]
    return runs


def find_run(folder: str | Path, algo: str | None = None, env_id: str | None = None, exp_id: int = 0) -> RunFolder:
    """The run numbered ``exp_id``, or the latest that has a model."""
    runs = select_runs([folder], [algo] if algo else [], [env_id] if env_id else [])
    if len({(run.path.parent, run.name) for run in runs}) == 1:
        runs.sort(key=lambda run: _number(run.path))
    if exp_id <= 0:
        return next((run for run in reversed(runs) if any(run.path.glob("*.zip"))), runs[-1])
    for run in reversed(runs):
        if _number(run.path) == exp_id:
            return run
    raise ValueError(f"There is no run number {exp_id} in {folder}. There are: {[_number(run.path) for run in runs]}.")
