"""Writes the Python client's blocking modules from its async ones: NAME.py from async_NAME.py.

Both forms are then plain source, which editors and type checkers read as it is.
"""

import io
import re
import subprocess
import sys
import tokenize
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "api/python/reprise_client"
RENAMED = {"async": "", "await": "", "aread": "read", "aiter_bytes": "iter_bytes"}


def without_async(source: str) -> str:
    """Changes only names and keywords, never a string or a comment."""
    lines = source.splitlines(keepends=True)
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
        if token.type == tokenize.NAME:
            name = RENAMED.get(token.string, re.sub("^(async_|Async)", "", token.string))
            (row, start), (_, end) = token.start, token.end
            line = lines[row - 1]
            lines[row - 1] = line[:start] + name + (line[end:] if name else line[end:].lstrip(" "))
    return "".join(lines)


def modules() -> dict[Path, str]:
    made = {}
    for source in sorted(PACKAGE.glob("async_*.py")):
        target = source.with_name(source.name.removeprefix("async_"))
        text = f"# Made by scripts/format from {source.name}. Edit that file, not this one.\n"
        text += without_async(source.read_text())
        for command in (
            ("check", "--select", "I,C416,UP028", "--fix", "--unsafe-fixes"),
            ("format",),
        ):
            ruff = [sys.executable, "-m", "ruff", *command, "-q", "--stdin-filename", str(target)]
            text = subprocess.check_output(ruff, input=text, text=True, cwd=PACKAGE)
        made[target] = text
    return made


if __name__ == "__main__":
    for path, text in modules().items():
        path.write_text(text)
