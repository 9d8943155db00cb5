"""A table as plain text, CSV, Markdown or LaTeX. In each, a user's text is never a formula or markup."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A spreadsheet that parts cells at semicolons starts a new one after each.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])")
# The last two would start a link.
_MARKDOWN = re.compile(r"[\\`*_\[\]{}]|([<>&|~$@^]|:(?=\S)|(?<=www)\.)", re.IGNORECASE)
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # At the start of a row, a bracket or a star would belong to the line break before it.
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}
_NARROW_HEADING = 10


class Column(NamedTuple):
    heading: str
    cells: list[str]
    #: Text is aligned left, and numbers right.
    is_text: bool = False


def printable(text: str) -> str:
    """With line breaks, a terminal's escape codes and other invisible characters spelled out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def as_plain_text(columns: Sequence[Column]) -> str:
    """A long heading takes two lines, so that the table fits a terminal."""
    headings = [textwrap.wrap(column.heading, max(_NARROW_HEADING, *map(len, column.cells))) for column in columns]
    height = max(map(len, headings))
    padded = []
    for heading, column in zip(headings, columns, strict=True):
        cells = [*[""] * (height - len(heading)), *heading, *map(printable, column.cells)]
        width = max(map(len, cells))
        padded.append([cell.ljust(width) if column.is_text else cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def as_csv(headings: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it. None is an empty cell."""
    text = io.StringIO()
    guarded = ([_FORMULA.sub(r"\1'", printable(x)) if isinstance(x, str) else x for x in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([headings, *guarded])
    return text.getvalue()


def as_markdown(columns: Sequence[Column]) -> str:
    def escaped(text: str) -> str:
        # Not every dialect takes a backslash before the characters of the second kind.
        return _MARKDOWN.sub(lambda match: f"&#{ord(match[0])};" if match[1] else f"\\{match[0]}", printable(text))

    rows = ([c.heading, "---" if c.is_text else "---:", *map(escaped, c.cells)] for c in columns)
    return "".join(f"| {' | '.join(row)} |\n" for row in zip(*rows, strict=True))


def as_latex(columns: Sequence[Column]) -> str:
    """A `tabular` that needs no package."""

    def escaped(text: str, is_text: bool) -> str:
        text = "".join(_LATEX.get(character, character) for character in printable(text))
        return re.sub(r"-(?=-)", "-{}", text) if is_text else re.sub(r"-(?=\d)", "$-$", text)

    cells = ([escaped(text, column.is_text) for text in (column.heading, *column.cells)] for column in columns)
    heading, *rows = (" & ".join(row) + r" \\" for row in zip(*cells, strict=True))
    start = r"\begin{tabular}{" + "".join("l" if column.is_text else "r" for column in columns) + "}"
    return "\n".join([start, r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
