"""Seeds that do not overlap."""

import zlib

import numpy as np

from sb3_arena.common.checks import check_count


def derive_seed(seed: int | None, purpose: str) -> int:
    """Return an unrelated seed for each purpose, or a fresh one for `None`.

    SB3 seeds env `i` with `seed + i`, so without this runs 0 and 1 would share most of their start states.
    The result is below 2**30, which leaves room for that sum in simulators with 32-bit seeds.
    """
    if seed is not None:
        check_count("seed", seed, least=0)
    sequence = np.random.SeedSequence(seed, spawn_key=[zlib.crc32(purpose.encode())])
    return int(sequence.generate_state(1)[0] >> 2)
