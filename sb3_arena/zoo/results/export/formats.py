"""The formats of an export, and where each writes. It needs no torch, so a bad flag is refused at once."""

import os
from pathlib import Path

from sb3_arena.common.checks import check_choice

#: Each format's kind of file. The hand-in is a folder.
SUFFIXES = {"onnx": (".onnx",), "unity": (".onnx",), "pth": (".pth", ".pt"), "udacity": ()}


def read_output(output: str | os.PathLike[str] | None, format: str | None) -> tuple[str, Path | None]:
    """The format, which is by default the one that `output` implies; and the file that it names, if it is no folder."""
    path = Path(output or "")
    implied = next((name for name, suffixes in SUFFIXES.items() if path.suffix.lower() in suffixes), None)
    format = (implied or "onnx") if format is None else format
    check_choice("format", format, SUFFIXES)
    if implied and path.suffix.lower() not in SUFFIXES[format]:
        remedy = f"End its name with {SUFFIXES[format][0]}" if SUFFIXES[format] else "Name a folder"
        raise ValueError(f"--format {format} cannot be written to {output}. {remedy}.")
    if not implied and path.is_file():
        raise ValueError(f"{output} is a file, and neither an .onnx nor a .pth one. Name one of those, or a folder.")
    return format, path if implied else None
