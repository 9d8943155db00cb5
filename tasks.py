"""Set up .venv and run one of the project's jobs in it: python tasks.py demo."""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
# job: (what to install, its commands)
JOBS = {
    "demo": (".", ["sb3-arena train --algo cem --env CartPole-v1 --progress"]),
    "test": (".[test]", ["pytest -q -n 2"]),
    "lint": (".[test]", ["ruff check .", "ruff format --check .", "lint-imports --no-cache", "mypy"]),
    "docs": (".[docs]", ["mkdocs build --strict --quiet"]),
    "benchmarks": (".[benchmark]", ["python -m benchmarks"]),
}


def run(program: str, *arguments: str) -> None:
    if code := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT):
        sys.exit(code)


def install(requirement: str) -> None:
    """Once, and again whenever the project's requirements change."""
    wanted = requirement.encode() + (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    receipt = VENV / f".installed-{hashlib.sha256(wanted).hexdigest()[:12]}"
    if not receipt.exists():
        print(f"Installing {requirement} in {VENV}. That can take a few minutes.", flush=True)
        if not any(PROGRAMS.glob("pip*")):
            venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        run("python", "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt", "--editable", requirement)
        receipt.touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    jobs = parser.parse_args().jobs
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This is Python {sys.version.split()[0]}. Run this with Python 3.11 or later.")
    for job in jobs:
        requirement, commands = JOBS[job]
        install(requirement)
        for command in commands:
            run(*command.split())
