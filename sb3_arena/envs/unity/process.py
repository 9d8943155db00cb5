"""Finding a Unity build, and running it so that nothing is left behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sb3_arena.common.processes import start_child
from sb3_arena.envs.unity.errors import UnityError

_SUFFIXES = {"win32": [".exe"], "darwin": [".app"]}.get(sys.platform, [".x86_64", ".x86"])
_PLATFORM = re.compile(r"_(Linux|Windows)(_NoVis|_x86_64|_x86)?$")
_LOG_TAIL_BYTES = 1500


def find_executable(build: str | os.PathLike[str]) -> Path:
    """Take the executable, its path without the suffix, or the folder that holds it."""
    path = Path(build).expanduser().absolute()
    found = [path] if path.is_file() or (path.suffix == ".app" and path.is_dir()) else []
    for suffix in _SUFFIXES:
        if not found and Path(f"{path}{suffix}").exists():
            found = [Path(f"{path}{suffix}")]
        if not found and path.is_dir():
            found = _files(path, f"*{suffix}")
    if len(found) == 1 and found[0].is_dir():
        found = _files(found[0], "Contents/MacOS/*")
    if not found:
        raise FileNotFoundError(f"No Unity build at {path}. Give the path of the game's {_SUFFIXES[0]} file.")
    if len(found) > 1:
        raise ValueError(
            f"{path} holds several builds: {', '.join(file.name for file in found)}. Give the path of one."
        )
    if not os.access(found[0], os.X_OK):
        raise PermissionError(f"The Unity build {found[0]} is not executable. Mend that with chmod +x.")
    return found[0]


def _files(folder: Path, pattern: str) -> list[Path]:
    """Without the hidden ones that macOS leaves, and the program that Unity puts beside each Windows build."""
    return [file for file in sorted(folder.glob(pattern)) if not file.name.startswith((".", "UnityCrashHandler"))]


def build_names(build: str) -> list[str]:
    """What a config may call this build: `Tennis_Linux_NoVis` is `Tennis`, and so is a folder with `Tennis.exe`."""
    stems = [Path(build).stem]
    with suppress(OSError, ValueError):
        stems.append(find_executable(build).stem)
    return list(dict.fromkeys(name for stem in stems for name in (stem, _PLATFORM.sub("", stem))))


class Process:
    """A running build. It gets a working folder of its own, since players that share a log file can hang."""

    def __init__(self, executable: Path, arguments: Sequence[str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sb3_arena-unity-"))
        if "-logfile" not in map(str.lower, arguments):
            arguments = [*arguments, "-logFile", str(self.folder / "player.log")]
        # gRPC would send even a connection to localhost through a proxy.
        direct = ",".join(filter(None, [os.environ.get("no_proxy"), "localhost,127.0.0.1"]))
        try:
            with (self.folder / "output.log").open("wb") as output:
                self.popen = start_child(
                    [executable, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self.folder,
                    env={**os.environ, "no_proxy": direct},
                )
        except OSError as error:
            shutil.rmtree(self.folder)
            raise UnityError(
                f"The Unity build {executable} cannot start: {error.strerror}. "
                "Is it built for this operating system and processor?"
            ) from None

    def ending(self) -> str | None:
        """How the process ended, or None while it runs."""
        code = self.popen.poll()
        if code is None:
            return None
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"

    def log_tail(self) -> str:
        tails = []
        for path in sorted(self.folder.glob("*.log")):
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
                tails.append(file.read().decode(errors="replace").strip())
        return "\n".join(filter(None, tails))

    def stop(self, patience: float) -> None:
        try:
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(patience)
        finally:
            with suppress(OSError):
                # The build may be a script that starts the game, so its children go too.
                if sys.platform != "win32":
                    os.killpg(self.popen.pid, signal.SIGKILL)
                elif self.popen.poll() is None:
                    subprocess.run(["taskkill", "/F", "/T", "/PID", str(self.popen.pid)], capture_output=True)
            self.popen.kill()
            self.popen.wait()
            shutil.rmtree(self.folder, ignore_errors=True)
