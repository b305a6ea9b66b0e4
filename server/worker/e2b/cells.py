"""A step as a notebook's cell: % and ! lines, and rich results."""

from __future__ import annotations

import binascii
import sys

from .. import masks, session, values
from . import display
from .source import CALL, as_python, split_envs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

TEXT_FORMATS = ("html", "markdown", "svg", "latex", "javascript")
BINARY_FORMATS = ("png", "jpeg", "pdf")


class Cell:
    def __init__(self, step: session.Step) -> None:
        """Puts plain Python in place of the step's source."""
        source, envs = split_envs(step.source)
        self.envs = masks.remove(envs)
        self.is_call = source.startswith(CALL)
        step.source = session.sources[step.filename] = source if self.is_call else as_python(source)
        last_line = step.source.rstrip().rpartition("\n")[2]
        ends_in_command = step.source != source and last_line.startswith("import subprocess; ")
        self.is_quiet = self.is_call or ends_in_command or source.rstrip().endswith(";")

    def run(self, evaluate: Callable[..., object], *args: object) -> object:
        if commands := sys.modules.get(f"{__package__}.commands"):
            commands.tend()
        environ = __import__("os").environ if self.envs else {}
        before = {name: environ.get(name) for name in self.envs}
        environ.update(self.envs)
        try:
            value = evaluate(*args)
            if value is not None and not self.is_quiet:
                show(value, is_main=True)
            return value
        except BaseException as error:
            report(error)
            raise
        finally:
            for name, old in before.items():
                environ.pop(name, None)
                environ.update({} if old is None else {name: old})
            if not self.is_call:
                show_open_figures()


def report(error: BaseException) -> None:
    """The whole text, since smolagents carries its answer in it."""
    try:
        display({"raised": str(error)})
    except Exception:
        return  # The step's own error has the head and the tail.


def show_open_figures() -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot and not session.step.final and pyplot.get_fignums():
        pyplot.show()


def base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def represent(value: object, kind: str) -> Any:
    """What `_repr_html_` or the like gives, without the metadata that may go with it."""
    method = getattr(type(value), f"_repr_{kind}_", None)
    data = method(value) if callable(method) else None
    return data[0] if isinstance(data, tuple) else data


def add_formats(value: Any, formats: dict[str, Any]) -> None:
    if type(value) in (dict, list):
        formats["json"] = value
    if type(value).__module__ == "builtins":
        return
    from ..notebook import displaying
    from ..steps import images
    from ..values.convert import is_a

    if isinstance(value, displaying.Image):
        formats["jpeg" if images.kind_of(value.data) == "jpeg" else "png"] = base64(value.data)
    elif is_a(value, "PIL.Image", "Image"):
        formats["png"] = base64(images.read(value))
    elif is_a(value, "matplotlib.figure", "Figure"):
        from . import charts

        formats["png"] = base64(images.read(value))
        formats["chart"] = charts.describe(value)
    else:
        for kind in (*TEXT_FORMATS, *BINARY_FORMATS):
            data = represent(value, kind)
            if isinstance(data, str) or (isinstance(data, bytes) and kind in BINARY_FORMATS):
                formats[kind] = data if isinstance(data, str) else base64(data)
        if (data := represent(value, "json")) is not None:
            formats["json"] = data
        if is_a(value, "pandas", "DataFrame"):
            formats["data"] = value.to_dict("list")


def show(value: object, is_main: bool = False) -> None:
    """A format that fails, or does not fit, is left out. The text comes last of all."""
    text = value if type(value) is str else values.describe(value)
    plain = {"text": text, "is_main_result": is_main}
    formats: dict[str, Any] = {}
    try:
        add_formats(value, formats)
    except Exception as error:
        print(f"[A format of the result is left out: {error!r}]", file=sys.stderr)
    shown = {kind: data for kind, data in formats.items() if kind not in ("json", "data", "chart")}
    for result in (plain | formats, plain | shown, plain | {"text": values.describe(value)}):
        try:
            display({"result": result})
            break
        except (ValueError, TypeError, RecursionError) as error:
            print(f"[Part of the result is left out: {error}]", file=sys.stderr)
    if is_main and "chart" in formats and (pyplot := sys.modules.get("matplotlib.pyplot")):
        pyplot.close(value)  # Or it would be shown again as an open figure.
