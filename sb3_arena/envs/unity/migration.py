"""The arguments that give a run of format 1 or 2 the spaces and the scores that it was trained with."""

from collections.abc import Mapping
from typing import Any


def upgrade_env_kwargs(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Then, every sensor of rank 3 was bytes, and a match was one team of like agents with a Box for actions."""
    is_match = env_kwargs.get("agents_per_match") or env_kwargs.get("matches")
    return {"uint8_pictures": True, **({"stack_agents": True, "teams": False} if is_match else {}), **env_kwargs}
