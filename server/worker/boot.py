"""Reads the worker's other modules from standard input, and starts it."""

import posix
import sys

del sys.path[0]  # No file in the workspace may stand in for a module that the worker needs.


def read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += posix.read(0, size - len(data)) or sys.exit("the worker's source was cut short")
    return data


parts = read(int.from_bytes(read(4), "big")).split(b"\0")
sources = {f"_reprise.{parts[i].decode()}": parts[i + 1] for i in range(0, len(parts) - 1, 2)}
sources["_reprise"] = b"__path__ = []"


class Bundle:
    def find_spec(self, name: str, *_: object) -> object:
        spec = sys.modules["_frozen_importlib"].ModuleSpec
        return spec(name, self) if name in sources else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"]
        exec(compile(sources[name], f"<{name}>", "exec", optimize=2), vars(module))


sys.meta_path.insert(0, Bundle())  # type: ignore[arg-type]
__import__("_reprise.supervisor").supervisor.main()
