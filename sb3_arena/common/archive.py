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
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import stable_baselines3
import torch as th

from sb3_arena.common.checks import check_sizes, count_weights
from sb3_arena.common.encoding import Decoder, NeedsPickleError, TooLargeError, encode
from sb3_arena.common.files import atomic_write

FORMAT_VERSION = 3
MAX_JSON_BYTES = 256 * 2**20
# We never compress, but people zip files again. A zip may unpack to this many times its size, plus a spare amount.
MAX_EXPANSION = 50
_SPARE_BYTES = 64 * 2**20
_SPARE_JSON_BYTES = 2**20
# A network that is named but not built, such as an unused critic, has no weights in the file.
_SPARE_WEIGHTS = 5_000_000
_ARRAYS = "pytorch_variables"
# What zipfile, json, torch, numpy and Gymnasium raise when they are handed nonsense.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError),
    *(RuntimeError, AssertionError, AttributeError, ArithmeticError, MemoryError),
)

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


@contextmanager
def _reading(label: str, kind: str) -> Iterator[None]:
    """Whatever is wrong with the file becomes one ValueError that names it."""
    try:
        yield
    except NeedsPickleError:
        raise
    except TooLargeError as error:
        raise ValueError(f"{label} {error}. If it is damaged, use another copy.") from None
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        raise ValueError(f"{label} is cut short, damaged or no {kind} file ({cause}). Use another copy.") from error


def _label(source: Source) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "The file"


def open_zip(source: Source) -> zipfile.ZipFile:
    """Open any model file, ours or SB3's, once it is known to unpack to a size in keeping with its own."""
    with _reading(_label(source), "model"):
        return _checked_zip(source)


def _checked_zip(source: Source) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(source)
    try:
        members = archive.infolist()
        # Other methods unpack without a bound, whatever size the zip declares.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise TooLargeError("is compressed with another method than deflate; zip it again without compression")
        size = archive.fp.seek(0, os.SEEK_END)  # type: ignore[union-attr]
        _check_expansion(sum(member.file_size for member in members), size, _SPARE_BYTES)
        if "data" in archive.namelist():  # As Python objects, JSON takes 20 times its size again.
            data = archive.getinfo("data")
            if data.file_size > MAX_JSON_BYTES:
                raise TooLargeError(f"holds more than {MAX_JSON_BYTES >> 20} MB of settings, which is the limit")
            _check_expansion(data.file_size, min(data.compress_size, size), _SPARE_JSON_BYTES)
    except TooLargeError:
        archive.close()
        raise
    return archive


def _check_expansion(unpacked: int, packed: int, spare: int) -> None:
    if unpacked > MAX_EXPANSION * packed + spare:
        raise TooLargeError(
            f"unpacks to more than {MAX_EXPANSION} times its size, which is the limit; zip it again without compression"
        )


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Unlike `archive.read`, this never unpacks more than the member says that it holds."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def _load_tensors(content: bytes) -> Any:
    _checked_zip(io.BytesIO(content)).close()  # Torch's own file is a zip too.
    return th.load(io.BytesIO(content), "cpu", weights_only=True)


def _count_stored(value: Any) -> int:
    """The numbers in a state dict. A tensor may claim any shape over a single stored number, and that is refused."""
    if isinstance(value, th.Tensor):
        if value.nbytes > value.untyped_storage().nbytes():
            raise TooLargeError("has a tensor that is larger than the numbers stored for it")
        return value.numel()
    return sum(map(_count_stored, value.values())) if isinstance(value, dict) else 0


def read_archive(
    source: Source, kind: str, replacements: Mapping[str, Any] | None = None, allow_pickle: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the entries, with `format_version` among them, and the state dicts.

    An entry named in `replacements` is taken from there, and never decoded.
    """
    if isinstance(source, str | os.PathLike) and (zip_path(source).is_file() or not Path(source).is_file()):
        source = zip_path(source)
    label, replacements = _label(source), replacements or {}
    with open_zip(source) as archive:
        with _reading(label, kind):
            data = dict(json.loads(read_member(archive, "data")))
        _check_header(data, kind, label)
        with _reading(label, kind):
            names = [name.removesuffix(".pth") for name in archive.namelist() if name.endswith(".pth")]
            state_dicts = {name: _load_tensors(read_member(archive, f"{name}.pth")) for name in names}
            n_stored = _count_stored(state_dicts)
            decoder = Decoder(state_dicts.pop(_ARRAYS), allow_pickle)
            entries = {"format_version": data["format_version"]}
            for name, value in data["entries"].items():
                entries[name] = replacements[name] if name in replacements else _decode(decoder, name, value, label)
            if "policy_kwargs" in entries:
                _check_settings({name: entries[name] for name in entries if name not in replacements}, n_stored)
    return entries, state_dicts


def _decode(decoder: Decoder, name: str, value: Any, label: str) -> Any:
    try:
        return decoder.decode(value)
    except NeedsPickleError:
        raise NeedsPickleError(
            f"{label}: {name!r} holds a function or class of its author's, and loading that runs their code. "
            f"If you trust the file, pass allow_pickle=True; or replace it with custom_objects={{{name!r}: ...}}."
        ) from None


def _check_settings(entries: dict[str, Any], n_stored: int) -> None:
    """The model is built from these before it is given its weights, so a small file must not ask for a large one."""
    check_sizes(entries)
    if _least_weights((entries.get("policy_kwargs") or {}).get("net_arch")) > n_stored + _SPARE_WEIGHTS:
        raise TooLargeError("has a net_arch with more weights than it holds")


def _least_weights(net_arch: Any) -> int:
    """Those of its largest network. Any form passes, since a user's policy may have one of its own."""
    parts = list(net_arch.values()) if isinstance(net_arch, dict) else net_arch
    if not isinstance(parts, list | tuple):
        return 0
    sizes = [] if isinstance(net_arch, dict) else [max(size, 0) for size in parts if isinstance(size, int)]
    return max([count_weights([0, *sizes]), *map(_least_weights, parts)])


def _check_header(data: dict[str, Any], kind: str, label: str) -> None:
    if not isinstance(data.get("format_version"), int):
        raise ValueError(f"{label} was not saved by sb3_arena. Load it with the class that saved it, such as PPO.")
    if data["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{label} has format {data['format_version']}, and this sb3_arena reads up to {FORMAT_VERSION}. "
            "Upgrade sb3_arena."
        )
    if data.get("kind") != kind:
        raise ValueError(f"{label} holds a {data.get('kind')!s:.40}, not a {kind}. Load it as that.")
