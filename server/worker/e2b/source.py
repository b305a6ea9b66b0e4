"""What the code of an E2B sandbox's step means, for running it and for its preview."""

from __future__ import annotations

import _ast

from ..channel import scan

CALL = "_e2b.call("
BASH = "%%bash\n"
ENVS = "\n# _e2b.envs: "  # Begins the last line of a cell that has variables of its own.


def split_envs(code: str) -> tuple[str, dict[str, str]]:
    source, mark, envs = code.rpartition(ENVS)
    try:
        return (source, dict(scan(envs, 0)[0])) if mark and "\n" not in envs else (code, {})
    except (StopIteration, ValueError, TypeError):
        return code, {}  # It is only a comment.


def as_python(source: str) -> str:
    if source.startswith(BASH):  # It fails if the script does, as in a notebook.
        arguments = ["bash", "-c", source.removeprefix(BASH)]
        return f"import subprocess; subprocess.run({arguments!r}, check=True)"
    flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | _ast.PyCF_ONLY_AST
    try:
        compile(source, "<cell>", "exec", flags, dont_inherit=True)
    except SyntaxError:
        from ..preview import magics

        if translated := magics.translate(source):
            return translated[0]
    return source


def equivalent(call: str) -> str:
    """Python that names the command or the paths of one of the server's calls."""
    try:
        name, end = scan(call, len(CALL))
        request = dict(scan(scan(call, end + len(", "))[0], 0)[0])
        if name == "run":
            return f"subprocess.run({[request['cmd'], *(request.get('args') or [])]!r})"
    except (StopIteration, ValueError, TypeError, KeyError):
        return ""
    paths = (request.get(key) for key in ("path", "source", "destination"))
    return "\n".join(f"open({path!r})" for path in paths if isinstance(path, str))


def to_preview(code: str) -> str:
    source = split_envs(code)[0]
    return as_python(source) + (f"\n{equivalent(source)}" if source.startswith(CALL) else "")
