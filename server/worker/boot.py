"""Gets the worker's other modules from the server, and starts it."""

import marshal
import posix
import sys

del sys.path[0]  # No file in the workspace may stand in for a module that the worker needs.


def read(size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        rest = rest[posix.readv(0, [rest]) or sys.exit("the worker's source was cut short") :]
    return data


def send(kind: bytes, body: bytes) -> None:
    header = b'{"type":"%s","build":%d}' % (kind, sys.hexversion)
    data = (len(header) << 32 | len(body)).to_bytes(8, "big") + header + body
    while data:
        data = data[posix.write(1, data) :]


def load() -> "bytes | bytearray":
    send(b"boot", b"")
    header, body = map(read, divmod(int.from_bytes(read(8), "big"), 1 << 32))
    if b"source" in header:
        parts = body.decode().split("\0")
        sources = {f"_reprise.{parts[i]}": parts[i + 1] for i in range(0, len(parts) - 1, 2)}
        sources["_reprise"] = "__path__ = []"
        codes = ((n, compile(text, f"<{n}>", "exec", optimize=2)) for n, text in sources.items())
        compiled = marshal.dumps({name: marshal.dumps(code) for name, code in codes})
        send(b"compiled", compiled)
        return compiled
    return body


modules = marshal.loads(load())


class Bundle:
    def find_spec(self, name: str, *_: object) -> object:
        spec = sys.modules["_frozen_importlib"].ModuleSpec
        return spec(name, self) if name in modules else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        exec(marshal.loads(modules[vars(module)["__name__"]]), vars(module))


sys.meta_path.insert(0, Bundle())  # type: ignore[arg-type]
__import__("_reprise.supervisor").supervisor.main()
