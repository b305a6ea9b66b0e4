"""What models expect of a notebook: `python`, `pip`, `IPython.display`, and figures that show."""

from __future__ import annotations

import sys

from .. import session
from ..patching import RUNTIME, when_imported
from . import commands

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MACHINERY = ("importlib", "frozen_importlib", "reprise.patching")

installed = False


class StandIn:
    """Makes the modules of a package that is not installed. A library that only looks whether it
    is there does not get them."""

    def __init__(self, package: str, fill: Callable[[Any], None]) -> None:
        self.package, self.exec_module = package, fill

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        top = name.partition(".")[0]
        if top != self.package or hasattr(sys.modules.get(top), "__file__"):
            return None
        frame: Any = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").lstrip("_").startswith(MACHINERY):
            frame = frame.f_back
        if frame and frame.f_code.co_filename.startswith((RUNTIME, sys.base_prefix)):
            return None
        return sys.modules["_frozen_importlib"].ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: object) -> None:
        return None


def patch_of(module: str, name: str) -> Callable[[Any], None]:
    """A function of this package, which is loaded only if it is needed."""
    return lambda target: getattr(__import__(module, globals(), None, [name], 1), name)(target)


def install() -> None:
    """Is called at each step, since those of an earlier edition may come first."""
    global installed
    if installed or not session.is_notebook:
        return
    installed = True
    commands.install()
    sys.meta_path.append(StandIn("IPython", patch_of("displaying", "fill_ipython")))
    when_imported("matplotlib.pyplot", patch_of("figures", "patch_pyplot"))
    when_imported("PIL.Image", patch_of("figures", "patch_pillow"))
    when_imported("openpyxl.writer.excel", patch_of("workbooks", "patch_writer"))
