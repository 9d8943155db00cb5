"""Reading a monitor file: ours or SB3's, half written by a run in progress, or saved and sorted by a spreadsheet."""

import csv
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]

_NUMBERS = ("r", "l", "t", "timesteps")  # SB3's own files lack the last.
# Sorting can move the two header lines anywhere, and a spreadsheet quotes and pads the cells of the first.
_HEADER = re.compile(r"^.*t_start\W+(\d+(?:\.\d+)?).*", re.MULTILINE)
_ENV_ID = re.compile(r'env_id"*: "+([^"]*)')
_NAMES = re.compile(r'^(?:.*[,;\t])?[ "]*[rl][ "]*([,;\t]).*', re.MULTILINE)
_TITLE = re.compile(r'^(?![ "]*[-+.\d]).+', re.MULTILINE)
_EMPTY_ROW = re.compile(r'^[ ,;\t"]+$', re.MULTILINE)


def read_monitor_file(path: Path) -> tuple[dict[str, Any], Columns]:
    """The header's ``t_start`` and ``env_id``, and each column by name, in the order in which the episodes ended.

    ``r``, ``l``, ``t`` and ``timesteps`` are numbers, and any other column is text.
    """
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    header: dict[str, Any] = {"t_start": 0.0}
    if line := _HEADER.search(text):
        env_id = _ENV_ID.search(line[0])
        header = {"t_start": float(line[1]), "env_id": env_id[1] if env_id else "None"}
        text = text[: line.start()] + text[line.end() :]
    if "\n" not in text.strip():  # No episode has ended yet.
        return header, {name: np.empty(0) for name in _NUMBERS}
    try:
        columns = _read_columns(text)
    except ValueError as error:
        cause = re.sub(r"float64 at row.*", "a number", str(error)).rstrip(".")  # numpy's rows are not the file's.
        raise ValueError(f"{path} is damaged or not a monitor file: {cause:.200}. Mend it, or remove it.") from error
    # The last key decides first. With every number as a key, the order of the file's rows means nothing.
    order = np.lexsort([columns[name] for name in _NUMBERS if name in columns])
    return header, {name: column[order] for name, column in columns.items()}


def _read_columns(text: str) -> Columns:
    line = _NAMES.search(text)
    names = [name.strip() for name in next(csv.reader([line[0]], delimiter=line[1]))] if line else []
    if line is None or not {"r", "l", "t"} <= set(names):
        raise ValueError("no line of UTF-8 text names the columns r, l and t")
    above = _TITLE.sub("", text[: line.start()])
    body, _, last = _EMPTY_ROW.sub("", above + text[line.end() :]).rpartition("\n")
    # Times have decimals, so a file without a point writes them with a comma.
    decimal_comma = "." not in body + last
    columns = _parse(body, names, line[1], decimal_comma)

    # A last line with no end is whole, as an editor may leave it, unless a run is in the middle of writing it.
    with suppress(ValueError):
        final = _parse(last, names, line[1], decimal_comma)
        if last and not _is_cut_short(final, columns):
            columns = {name: np.concatenate([column, final[name]]) for name, column in columns.items()}
    for name in columns.keys() & {"l", "timesteps"}:
        if (fractions := columns[name][columns[name] % 1 != 0]).size:
            raise ValueError(f"{name} holds {fractions[0]:g}, which is no number of steps (use no thousands separator)")
        columns[name] = columns[name].astype(np.int64)
    return columns


def _parse(rows: str, names: list[str], delimiter: str, decimal_comma: bool) -> Columns:
    def read(wanted: list[str], **options: Any) -> Columns:
        if not wanted or not rows.strip():
            return {name: np.empty(0, options["dtype"]) for name in wanted}
        places = [names.index(name) for name in wanted]
        table = np.loadtxt(
            io.StringIO(rows), delimiter=delimiter, usecols=places, ndmin=2, quotechar='"', comments=None, **options
        )
        return dict(zip(wanted, table.T, strict=True))

    to_number = (lambda cell: float(cell.replace(",", "."))) if decimal_comma else None
    numbers = read([name for name in _NUMBERS if name in names], dtype=float, converters=to_number)
    return numbers | read([name for name in names if name and name not in _NUMBERS], dtype=object)


def _is_cut_short(row: Columns, others: Columns) -> bool:
    """A step that has lost digits lies before those of earlier episodes."""
    return "timesteps" in row and bool(((others["t"] < row["t"]) & (others["timesteps"] > row["timesteps"])).any())
