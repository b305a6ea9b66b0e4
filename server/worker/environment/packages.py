"""Makes a runtime's packages importable, and those that expect a desktop at home in a sandbox."""

from __future__ import annotations

import sys

from ..patching import RUNTIME, PatchingLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SETTINGS = {"MPLBACKEND": "Agg", "MPLCONFIGDIR": "/tmp/.matplotlib"}


class OwnFontsLoader(PatchingLoader):
    """matplotlib's first import reads every font that it can find. The machine's would take long,
    and would make a chart depend on the machine, so it is shown only those that it ships."""

    def exec_module(self, module: Any) -> None:
        os: Any = __import__("os")
        walk, path = os.walk, os.environ.get("PATH", "")
        module.__loader__ = module.__spec__.loader = self.loader
        os.walk = lambda top, *a, **k: walk(top, *a, **k) if str(top).startswith(RUNTIME) else ()
        os.environ["PATH"] = RUNTIME  # Which has no fc-list.
        try:
            self.loader.exec_module(module)
        finally:
            os.walk, os.environ["PATH"] = walk, path


class OwnFontsFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "matplotlib.font_manager":
            return None
        spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, path)
        if spec:
            spec.loader = OwnFontsLoader(spec.loader)
        return spec


def install() -> None:
    """Stands in for `site.main`, which would add packages that the digest does not cover."""
    sys.path.remove(RUNTIME)  # PYTHONPATH put it before the standard library.
    import os
    import site

    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    sys.meta_path.insert(0, OwnFontsFinder())
    site.sethelper()
    site.addsitedir(RUNTIME)
