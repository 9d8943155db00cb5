"""A model file with what belongs to it added as further members, so that the two can never be mismatched.

run_state       the statistics of normalising wrappers and, in a checkpoint, the state of the env and the run
replay_buffer   in a checkpoint of an off-policy algorithm

The algorithm's own ``load`` ignores both.
"""

import copy
import io
import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import BaseBuffer

from sb3_arena.common.algorithm import ArenaAlgorithm, check_weights
from sb3_arena.common.archive import open_zip, read_archive, read_member, write_archive
from sb3_arena.common.files import atomic_write

_STATE = "run_state"
_REPLAY = "replay_buffer"


def write_agent(path: Path, model: Any, state: dict[str, Any], with_replay: bool = False) -> None:
    """Write atomically, whatever the algorithm, and never a diverged model."""
    check_weights(model)
    saved, saved_state = io.BytesIO(), io.BytesIO()
    # Workers belong to the run's config. Whoever loads the model elsewhere gets the class's default.
    only_for_training = ["opponent_pool", *getattr(model, "replay_names", ())]
    model.save(saved, exclude=["n_workers", *(() if with_replay else only_for_training)])
    write_archive(saved_state, _STATE, state)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive, zipfile.ZipFile(saved) as members:
        for name in members.namelist():
            archive.writestr(name, members.read(name))
        archive.writestr(_STATE, saved_state.getvalue())
        if with_replay and getattr(model, "replay_buffer", None) is not None:
            with io.BufferedWriter(archive.open(_REPLAY, "w", force_zip64=True)) as member:
                if isinstance(model.replay_buffer, BaseBuffer) and not isinstance(model, ArenaAlgorithm):
                    pickle.dump(_filled_rows(model.replay_buffer), member, pickle.HIGHEST_PROTOCOL)
                else:
                    model.save_replay_buffer(member)


def _filled_rows(buffer: Any) -> Any:
    """A copy of one of SB3's buffers without its unused rows, which SB3 would store too."""

    def has_rows(value: Any) -> bool:
        if isinstance(value, dict):
            return bool(value) and all(map(has_rows, value.values()))
        return isinstance(value, np.ndarray) and value.shape[:2] == (buffer.buffer_size, buffer.n_envs)

    def filled(value: Any) -> Any:
        return (
            {key: filled(part) for key, part in value.items()} if isinstance(value, dict) else value[: buffer.pos + 1]
        )

    short = copy.copy(buffer)
    short.shortened = [name for name, value in vars(buffer).items() if not buffer.full and has_rows(value)]
    for name in short.shortened:
        setattr(short, name, filled(getattr(buffer, name)))
    return short


def _restore_unused_rows(buffer: Any, empty: Any) -> None:
    """Undo ``_filled_rows``, in the arrays of the ``empty`` buffer that it replaces where they fit."""

    def padded(rows: Any, whole: Any) -> Any:
        if isinstance(rows, dict):
            return {key: padded(part, (whole or {}).get(key)) for key, part in rows.items()}
        if whole is None or whole.shape != (buffer.buffer_size, *rows.shape[1:]):
            whole = np.zeros((buffer.buffer_size, *rows.shape[1:]), rows.dtype)
        whole[: len(rows)] = rows
        return whole

    for name in vars(buffer).pop("shortened", ()):
        setattr(buffer, name, padded(getattr(buffer, name), getattr(empty, name, None)))


def read_timesteps(path: Path) -> int:
    """How long the model in any file has trained, without loading it."""
    return _read_data(path, lambda data: int(data.get("entries", data)["num_timesteps"]))


def read_kind(path: Path) -> str | None:
    """The name of our class that saved the file, or None if something else did, without loading it."""
    return _read_data(path, lambda data: str(data["kind"]) if data.get("format_version") else None)


def _read_data(path: Path, pick: Callable[[Any], Any]) -> Any:
    with open_zip(path) as archive:
        try:
            return pick(json.loads(read_member(archive, "data")))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is cut short, damaged or not a model file. Use another copy.") from error


def read_state(path: Path) -> dict[str, Any]:
    """What ``write_agent`` added; empty for a model that something else saved."""
    with open_zip(path) as archive:
        if _STATE not in archive.namelist():
            return {}
        try:
            return read_archive(io.BytesIO(read_member(archive, _STATE)), _STATE)[0]
        except (ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path}: {error}") from error


def read_replay(path: Path, model: Any) -> bool:
    """Give a newly loaded model the replay buffer in the file. Returns whether there was one."""
    with open_zip(path) as archive:
        if _REPLAY not in archive.namelist():
            return False
        empty = model.replay_buffer
        with io.BufferedReader(archive.open(_REPLAY)) as member:  # type: ignore[type-var]
            model.load_replay_buffer(member)
    _restore_unused_rows(model.replay_buffer, empty)
    return True
