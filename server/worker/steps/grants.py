"""What a run gives its code: tools, built-in functions, and the environment's variables."""

from __future__ import annotations

import builtins
import posix
import sys

from .. import session, values
from ..supervisor import PROXY, TRUSTED_BUNDLE, TRUSTED_DIRECTORY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

provided: dict[str, Any] = {}  # The names that every step can use.
output_kb = 0


def final_answer(*answers: object, **named: object) -> NoReturn:
    session.require_open("final_answer")
    if answers and named:
        raise TypeError("final_answer() takes one value: put several in a list or a dict")
    answer: object = answers[0] if len(answers) == 1 else answers or named or None
    if len(named) == 1 and named.keys() <= {"answer", "final_answer", "result", "value", "output"}:
        (answer,) = named.values()
    if session.step.answer_checks:
        from . import answers as checks

        checks.check(answer, session.step.answer_checks)
    encoded = values.Encoder("the answer").encode(answer)
    session.finish_with_answer(encoded, values.quote(values.describe(answer)))
    raise session.Finished


def call_tools(*calls: Any, **options: Any) -> list[str]:
    from ..tools import calling

    return calling.call_tools(*calls, **options)


def show_image(image: object) -> None:
    from . import images

    images.show_image(image)


def display(*things: object, **options: object) -> None:
    from ..notebook import displaying

    displaying.display(*things)


def help(*subjects: Any) -> None:
    """Until the code's first import, when `site` puts the usual one in its place."""
    import pydoc

    pydoc.help(*subjects)


def set_environment(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        posix.environ[name.encode()] = session.environment[name.encode()] = value.encode()
        posix.putenv(name, value)


PROXY_VARIABLES = dict.fromkeys(
    ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), f"http://{PROXY[0]}:{PROXY[1]}"
) | {
    "SSL_CERT_DIR": TRUSTED_DIRECTORY,
    "REQUESTS_CA_BUNDLE": TRUSTED_DIRECTORY,
    "CURL_CA_BUNDLE": TRUSTED_BUNDLE,
}
EXTRAS = {"exit": sys.exit, "quit": sys.exit, "call_tools": call_tools, "show_image": show_image}


def take(frame: dict[str, Any], namespace: dict[str, Any]) -> None:
    """From `start`, or from `turn`, whose grants replace those before."""
    global output_kb
    for name, function in provided.items():
        for names in (namespace, vars(builtins)):
            if names.get(name) is function:
                del names[name]
    output_kb = frame["output_kb"]
    session.tools = frame.get("tools") or []
    placeholders = frame.get("environment") or {}
    set_environment({k: v for k, v in placeholders.items() if k not in PROXY_VARIABLES})
    final_answer.__module__ = "builtins"
    provided.clear()
    provided.update(final_answer=final_answer, ToolError=values.ToolError)
    if session.tools:
        from .. import tools

        provided.update((tool["name"], tools.make(tool)) for tool in session.tools)
    if any(tool.get("type") == "index" for tool in session.tools):
        from ..tools import index

        provided.setdefault("help", index.make_help(session.tools, provided))
    # Most are built-ins too, so that modules see them.
    for name, function in (provided | EXTRAS).items():
        vars(builtins).setdefault(name, function)


def renew(namespace: dict[str, Any]) -> None:
    """Gives back the names that the code has used for something else."""
    for name, function in provided.items():
        if not callable(namespace.get(name)):
            namespace[name] = function


def add_notebook_names() -> None:
    if session.is_notebook:
        vars(builtins).setdefault("display", display)
        vars(builtins).setdefault("help", help)
