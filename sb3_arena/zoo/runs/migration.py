"""What the env of a run or a study of format 1 or 2 needs, to be the env that it was then."""

from sb3_arena.envs.unity.migration import upgrade_env_kwargs
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.env_ids import is_unity


def with_env_of_format_2(config: Config) -> Config:
    if is_unity(config.env_id):
        return config.overlay({"env_kwargs": upgrade_env_kwargs(config.values.get("env_kwargs") or {})})
    if config.env_id.startswith("pettingzoo:"):  # All agents were one team, so stored scores are those of all.
        given = config.values.get("env_kwargs") or {}
        return config.overlay({"env_kwargs": {"flatten_images": True, "teams": False, **given}})
    return config
