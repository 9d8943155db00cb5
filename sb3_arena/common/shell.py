"""Printing a command that the user can paste into their shell."""

import re
import shlex
import sys
from collections.abc import Iterable


def shell_command(words: Iterable[object]) -> str:
    """Join the words of a command, quoted for cmd.exe on Windows and for a POSIX shell elsewhere."""
    return " ".join(map(_quote_for_cmd if sys.platform == "win32" else shlex.quote, map(str, words)))


def _quote_for_cmd(word: str) -> str:
    """`subprocess.list2cmdline` is for programs alone: it leaves `&` and `>` for cmd.exe to act on."""
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    # Backslashes are special only before a quote. A doubled quote is a plain one, and keeps cmd.exe inside the quotes.
    pieces = (re.sub(r'(\\+)(?="|\Z)', r"\1\1", piece).replace('"', '""') for piece in word.split("%"))
    return "^%".join(f'"{piece}"' for piece in pieces)  # %NAME% is expanded even inside quotes.
