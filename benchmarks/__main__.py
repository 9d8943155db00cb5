"""Run benchmarks by name, or all of them, and rewrite their sections of docs/benchmarks.md."""

import argparse
from importlib import import_module

from benchmarks.harness import write_section

# module.function, in the order of the page.
BENCHMARKS = [
    "suite.tasks",
    "cartpole.solving",
    "cem.solving",
    "cem.throughput",
    "cem.workers",
    "reinforce.solving",
    "reinforce.decay",
    "pong.scores",
    "pong.choices",
    "pong.speed",
    "tennis.solving",
    "tennis.holding",
    "tennis.flipping",
    "tennis_speed.updates",
    "tennis_speed.simulator",
    "mpe.games",
    "mpe.critics",
    "mpe.race",
    "mpe.agents",
    "self_play.games",
    "self_play.algorithms",
    "unity.overhead",
    "export.speed",
    "commands.speed",
    "corners.sweep",
    "startup.scripts",
    "evaluating.speed",
    "tuning.race",
    "tuning.speed",
    "tuning.workers",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"a module or one section: {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names
    chosen = [key for key in BENCHMARKS if not names or key in names or key.partition(".")[0] in names]
    if unknown := set(names) - {*chosen, *(key.partition(".")[0] for key in chosen)}:
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    for key in chosen:
        module, _, function = key.partition(".")
        section = getattr(import_module(f"benchmarks.{module}"), function)()
        print(section, flush=True)
        write_section(key, section, BENCHMARKS)
