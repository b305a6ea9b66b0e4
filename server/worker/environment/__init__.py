"""What the code's first import sets up: the module path, and the library's patches."""

from __future__ import annotations

import builtins
import sys

from .. import determinism, notebook, session, work
from ..patching import RUNTIME, PatchingFinder, when_imported
from .trust import patch_ssl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Refresher:
    """Python trusts a directory's time stamp, which is too coarse to show a file just written."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        for directory in list(sys.path_importer_cache):
            if not str(directory).startswith((sys.prefix, sys.base_prefix, RUNTIME)):
                sys.path_importer_cache.pop(directory, None)


def lines_of(source: str) -> list[str]:
    return [line + "\n" for line in source.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def patch_linecache(linecache: Any) -> None:
    update = linecache.updatecache

    def updatecache(filename: str, module_globals: Any = None) -> Any:
        source = session.sources.get(filename)
        if source is None:
            return update(filename, module_globals)
        linecache.cache[filename] = (len(source), None, lines_of(source), filename)
        return linecache.cache[filename][2]

    linecache.updatecache = updatecache


def patch_inspect(inspect: Any) -> None:
    """Lets `getsource` find a class, which unlike a function does not know its file."""
    plain_getfile = inspect.getfile

    def getfile(object: Any) -> Any:
        if isinstance(object, type) and object.__module__ == "__main__":
            for filename, source in reversed(session.sources.items()):
                if any(f"class {object.__name__}{after}" in source for after in ":([ "):
                    return filename
        return plain_getfile(object)

    inspect.getfile = getfile


def prepare(workspace: str) -> None:
    sys.meta_path[:0] = [Refresher(), PatchingFinder()]
    work.install()  # First, so that a lane stays the caller of a work item.
    determinism.install()
    when_imported("linecache", patch_linecache)
    when_imported("inspect", patch_inspect)
    when_imported("ssl", patch_ssl)

    if RUNTIME in sys.path:
        from . import packages

        packages.install()
    else:
        import site

        site.main()
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # Those of `site` close standard input.
    notebook.install()
    session.on_step.append(notebook.install)
    sys.path.append(workspace)  # Last, so that a file there cannot hide a library.
