"""EnvPool's envs, which are written in C++, under ids such as `envpool:Hopper-v5`."""

from functools import partial
from typing import Any

from sb3_arena.common.checks import check_choice
from sb3_arena.envs.vector import VectorEnvAdapter


class EnvPoolVecEnv(VectorEnvAdapter):
    """A pool that can be seeded after it is made.

    :param task: EnvPool's name for the env.
    :param n_envs: the number of parallel envs.
    :param kwargs: as for `envpool.make`.
    """

    #: Seeding restarts the simulator, so an algorithm should not do it for every episode.
    is_slow_to_seed = True

    def __init__(self, task: str, n_envs: int, **kwargs: Any) -> None:
        try:
            import envpool
        except ModuleNotFoundError as error:
            raise ValueError(f"envpool:{task} needs EnvPool: pip install 'sb3_arena[envpool]'") from error
        check_choice("EnvPool env", task, envpool.list_all_envs())
        # A pool whose batch is smaller than itself would answer for other envs at each step.
        names = {*envpool.make_spec(task).config._fields, "render_mode"} - {"num_envs", "batch_size", "seed"}
        for name in kwargs:
            check_choice("EnvPool argument", name, names)
        self._make = partial(envpool.make_gymnasium, task, num_envs=n_envs, **kwargs)
        pool: Any = self._make()  # It has a `VectorEnv`'s methods, but is none.
        super().__init__(pool)

    def reset(self) -> Any:
        if self._seeds[0] is not None:  # A pool takes its seed only when it is made.
            self.vector_env.close()
            self.vector_env = self._make(seed=self._seeds[0] % 2**30)
            self._reset_seeds()
        return super().reset()
