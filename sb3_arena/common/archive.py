"""The file in which models and other training state are stored: SB3's zip layout, versioned, written atomically.

data                    JSON: `format_version`, `kind` and the encoded `entries`
pytorch_variables.pth   the arrays that those entries refer to
<name>.pth              one state dict for each network and optimiser
"""

import io
import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import stable_baselines3
import torch as th

from sb3_arena.common.encoding import NeedsPickleError, decode, encode
from sb3_arena.common.files import atomic_write

FORMAT_VERSION = 2
MAX_JSON_BYTES = 256 * 2**20
_ARRAYS = "pytorch_variables"
_DAMAGE = (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, LookupError, TypeError, RuntimeError, UnicodeError)

Source = str | os.PathLike[str] | BinaryIO | io.BufferedIOBase


def zip_path(path: str | os.PathLike[str]) -> Path:
    """Add `.zip` unless it is there. The dot in a name such as `lr0.01` is not a suffix."""
    return Path(path) if Path(path).suffix == ".zip" else Path(f"{os.fspath(path)}.zip")


def write_archive(
    target: Source, kind: str, entries: Mapping[str, Any], state_dicts: Mapping[str, Any] | None = None
) -> None:
    """Store named values and state dicts. `kind` says what they make up, such as "CEM"."""
    arrays: dict[str, th.Tensor] = {}
    encoded = {}
    for name, value in entries.items():
        try:
            encoded[name] = encode(value, arrays)
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(f"{name!r} cannot be saved ({error}). Leave it out with exclude=[{name!r}].") from error
    data = json.dumps({"format_version": FORMAT_VERSION, "kind": kind, "entries": encoded})
    opened: Any = atomic_write(zip_path(target)) if isinstance(target, str | os.PathLike) else nullcontext(target)
    with opened as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data", data)
        archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)
        for name, tensors in {_ARRAYS: arrays, **(state_dicts or {})}.items():
            with io.BufferedWriter(archive.open(f"{name}.pth", "w", force_zip64=True), 2**16) as member:
                th.save(tensors, member)


def read_archive(
    source: Source, kind: str, replacements: Mapping[str, Any] | None = None, allow_pickle: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the entries, with `format_version` among them, and the state dicts.

    An entry named in `replacements` is taken from there, and never decoded.
    """
    if isinstance(source, str | os.PathLike) and (zip_path(source).is_file() or not Path(source).is_file()):
        source = zip_path(source)
    label = str(source) if isinstance(source, str | os.PathLike) else "The file"
    replacements = replacements or {}
    name = ""
    try:
        with zipfile.ZipFile(source) as archive:
            if archive.getinfo("data").file_size > MAX_JSON_BYTES:
                raise ValueError(f"{label} holds more than {MAX_JSON_BYTES >> 20} MB of settings, which is the limit.")
            data = json.loads(archive.read("data"))
            _check_header(data, kind, label)
            state_dicts = {
                member.removesuffix(".pth"): th.load(io.BytesIO(archive.read(member)), "cpu", weights_only=True)
                for member in archive.namelist()
                if member.endswith(".pth")
            }
        arrays = state_dicts.pop(_ARRAYS)
        entries = {"format_version": data["format_version"]}
        for name, value in data["entries"].items():
            entries[name] = replacements[name] if name in replacements else decode(value, arrays, allow_pickle)
    except NeedsPickleError:
        raise NeedsPickleError(
            f"{label}: {name!r} holds a function or class of its author's, and loading that runs their code. "
            f"If you trust the file, pass allow_pickle=True; or replace it with custom_objects={{{name!r}: ...}}."
        ) from None
    except (*_DAMAGE, json.JSONDecodeError) as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise ValueError(f"{label} is cut short, damaged or no {kind} file ({cause}). Use another copy.") from error
    return entries, state_dicts


def _check_header(data: dict[str, Any], kind: str, label: str) -> None:
    if "format_version" not in data:
        raise ValueError(f"{label} was not saved by sb3_arena. Load it with the class that saved it, such as PPO.")
    if data["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{label} has format {data['format_version']}, and this sb3_arena reads up to {FORMAT_VERSION}. "
            "Upgrade sb3_arena."
        )
    if data["kind"] != kind:
        raise ValueError(f"{label} holds a {data['kind']}, not a {kind}. Load it as that.")
