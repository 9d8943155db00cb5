"""The base of the wrappers that we put around an env unasked, and that should therefore take nothing from it."""

import inspect
from typing import Any

from stable_baselines3.common.vec_env import VecEnvWrapper


class TransparentWrapper(VecEnvWrapper):
    """Unlike SB3's wrappers, it shows the `reset_infos` of the env inside, and can be pickled and copied."""

    @property
    def reset_infos(self) -> list[dict[str, Any]]:
        return self.venv.unwrapped.reset_infos

    @reset_infos.setter
    def reset_infos(self, blanks: list[dict[str, Any]]) -> None:
        """SB3's constructor sets a list of the wrapper's own, which nothing ever fills."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "class_attributes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, class_attributes=dict(inspect.getmembers(type(self))))
