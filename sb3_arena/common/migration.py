"""What changed in all our model files after format 1. Each algorithm has a migration of its own beside this."""

import io
from typing import Any

from sb3_arena.common.archive import read_archive
from sb3_arena.common.wrapper_statistics import WrapperStatistics


def upgrade_format_1(entries: dict[str, Any], run_state: bytes | None) -> None:
    """Only a file from a run folder had its wrapper's statistics, among the run's state."""
    statistics = read_archive(io.BytesIO(run_state), "run_state")[0].get("statistics", {}) if run_state else {}
    by_key = {name.partition("/")[2]: each for name, each in statistics.items() if name.startswith("observations/")}
    if by_key:
        means, variances = ({key: each[name] for key, each in by_key.items()} for name in ("mean", "var"))
        entries.setdefault("wrapper_statistics", WrapperStatistics(means, variances))
