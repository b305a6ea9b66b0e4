"""Turns a notebook's `%` and `!` lines into Python, so that a reviewer sees what they do."""

from __future__ import annotations

import builtins
import re
import textwrap

from .repairs import parse

MOST_LINES = 50  # Each costs a parse.
NOTE = "Turned a notebook's % and ! lines into Python, or left them out."

# These change only how a notebook looks or behaves.
PASSED_OVER = {
    *("matplotlib", "load_ext", "reload_ext", "autoreload", "aimport", "config", "precision"),
    *("xmode", "colors", "pprint", "%time", "%timeit", "%capture", "%python", "%python3"),
}
PROGRAMS = {"pip", "pip3", "conda", "ls", "cat", "pwd", "mkdir", "rmdir", "rm", "cp", "mv"}
LINE = re.compile(
    r"(?:(?P<target>\w+)\s*=\s*)?!(?!=)(?P<command>.+)"
    r"|%(?P<name>%?\w+)(?P<rest>(?:\s.*)?)"
    r"|(?P<install>pip3? install .+)"
    r"|(?P<subject>[A-Za-z_][\w.]*)\?\??"
)
FIELD = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)((?:\.\w+|\[\d+\])*)\}")


def quoted(command: str) -> str:
    """IPython fills in {name}. awk's {print} is not such a name."""
    fields = [field for field in FIELD.finditer(command) if not hasattr(builtins, field[1])]
    if not fields:
        return repr(command)
    text = command.replace("{", "{{").replace("}", "}}")
    for field in {field[0] for field in fields}:
        text = text.replace(f"{{{field}}}", field)
    return f"f{text!r}"


def shell(command: str) -> str:
    return f"import subprocess; subprocess.run({quoted(command.strip())}, shell=True)"


def of_magic(name: str, rest: str) -> str | None:
    if name in PASSED_OVER:
        return "pass"
    if name in PROGRAMS:
        return shell(f"{name} {rest}")
    if name in ("time", "timeit"):
        return re.sub(r"^(?:-[nr] ?\d+\s+|-[oq]\s+)*", "", rest) or "pass"
    if name == "cd" and rest:
        folder = quoted(rest.strip("'\""))
        return f"import os; os.chdir({folder})"
    if name == "env" and (setting := re.fullmatch(r"(\w+)\s*[= ]\s*(.*)", rest)):
        return f"import os; os.environ[{setting[1]!r}] = {quoted(setting[2])}"
    if name == "run" and re.fullmatch(r"[^\s-]\S*", rest):
        return f"import runpy; globals().update(runpy.run_path({rest!r}, run_name='__main__'))"
    return None


def of_cell(name: str, rest: str, body: str) -> str | None:
    if name in ("%bash", "%sh"):
        return f"import subprocess; subprocess.run([{name[1:]!r}, '-c', {body!r}])"
    if name in ("%writefile", "%file") and (place := re.fullmatch(r"(-a\s+)?(\S+)", rest)):
        mode, text = "a" if place[1] else "w", body.removesuffix("\n") + "\n"
        return f"with open({place[2]!r}, {mode!r}) as _file: _file.write({text!r})"
    return None


def replace_line(lines: list[str], index: int) -> bool:
    end = index + 1
    while lines[end - 1].endswith("\\") and end < len(lines):
        end += 1
    text = " ".join(line.removesuffix("\\").strip() for line in lines[index:end])
    if not (found := LINE.fullmatch(text)):
        return False
    code: str | None
    if found["target"]:
        output = f"subprocess.getoutput({quoted(found['command'])}).splitlines()"
        code = f"import subprocess; {found['target']} = {output}"
    elif found["subject"]:
        code = f"help({found['subject']})"
    elif not found["name"]:
        code = shell(found["command"] or found["install"])
    elif code := of_cell(found["name"], found["rest"].strip(), "\n".join(lines[end:])):
        end = len(lines)
    else:
        code = of_magic(found["name"], found["rest"].strip())
    if code:
        indentation = lines[index].removesuffix(lines[index].lstrip())
        lines[index:end] = [indentation + code]
    return bool(code)


def translate(source: str) -> tuple[str, str] | None:
    """Only a line at which the parser stops is taken for one, so never a part of a string or of
    an expression."""
    lines = textwrap.dedent(source).split("\n") if source[:1] in " \t" else source.split("\n")
    for count in range(MOST_LINES + 1):
        try:
            parse(text := "\n".join(lines))
        except SyntaxError as error:
            # A cell's body need not be Python, and the parser may stop there first.
            places = [i for i, line in enumerate(lines[:1]) if line.startswith("%%")]
            places.append(min(error.lineno or 1, len(lines)) - 1)
            if not any(replace_line(lines, index) for index in places):
                return None
        else:
            return (text, NOTE) if count else None
    return None
