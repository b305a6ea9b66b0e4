"""`display()`, and as much of `IPython.display` as code that only shows things needs."""

from __future__ import annotations

import builtins
from typing import Any

from .. import session
from ..steps import images
from ..values.convert import is_a
from . import figures


class Text:
    def __init__(self, data: object = "", *args: Any, **options: Any) -> None:
        self.data = data

    def __repr__(self) -> str:
        return str(self.data)


class HTML(Text):
    def _repr_html_(self) -> object:
        return self.data


class Markdown(Text):
    def _repr_markdown_(self) -> object:
        return self.data


class Latex(Text):
    def _repr_latex_(self) -> object:
        return self.data


class SVG(Text):
    def _repr_svg_(self) -> object:
        return self.data


class JSON(Text):
    def _repr_json_(self) -> object:
        return self.data


class Image:
    def __init__(self, data: Any = None, url: Any = None, filename: Any = None, **_: Any) -> None:
        self.data = images.read(data or url or filename)

    def __repr__(self) -> str:
        return "<Image: pass it to display()>"


def display(*things: Any, **options: Any) -> None:
    for thing in things:
        if session.cells:
            session.cells.show(thing)
        elif isinstance(thing, Image):
            images.show_image(thing.data)
        elif isinstance(thing, str) and thing.startswith(images.URL_START):
            images.show_image(thing)
        elif (
            hasattr(type(thing), "savefig")
            or is_a(thing, "matplotlib.axes", "Axes")
            or is_a(thing, "PIL.Image", "Image")
        ):
            figures.present(thing)
        elif is_a(thing, "pandas.io.formats.style", "Styler"):
            print(thing.data)
        else:
            print(repr(thing))


def nothing(*args: Any, **options: Any) -> None:
    return None


def fill_ipython(module: Any) -> None:
    name = module.__name__
    if name == "IPython":
        # matplotlib and pandas ask these of an IPython that they find loaded.
        vars(module).update(get_ipython=nothing, version_info=(9, 0, 0), __version__="9.0.0")
        builtins.__import__("IPython.display")
    elif name in ("IPython.display", "IPython.core.display"):
        vars(module).update(HTML=HTML, Markdown=Markdown, Latex=Latex, SVG=SVG, JSON=JSON)
        vars(module).update(Math=Latex, Code=Text, Pretty=Text, FileLink=Text)
        vars(module).update(display=display, Image=Image, clear_output=nothing)
    elif name != "IPython.core":
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
