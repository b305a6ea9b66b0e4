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


def send(kind: bytes, body: "bytes | bytearray") -> None:
    header = b'{"type":"%s","build":%d}' % (kind, sys.hexversion)
    data = (len(header) << 32 | len(body)).to_bytes(8, "big") + header + body
    while data:
        data = data[posix.write(1, data) :]


def load() -> tuple[bytearray, bytearray]:
    send(b"boot", b"")
    header, body = map(read, divmod(int.from_bytes(read(8), "big"), 1 << 32))
    if header.startswith(b'{"type":"source"'):
        parts, codes = body.decode().split("\0"), {}
        for path, text in zip(parts[::2], parts[1::2], strict=False):
            name = f"_reprise/{path}".removesuffix("/__init__").replace("/", ".")
            # Replays compare printed tracebacks, so a file's name leaves out its package.
            code = compile(text, f"<_reprise.{name.split('.')[-1]}>", "exec", optimize=2)
            codes[name] = (path.endswith("__init__"), marshal.dumps(code))
        send(b"compiled", body := bytearray(marshal.dumps(codes)))
    return header, body


order, bytecode = load()
modules = marshal.loads(bytecode)
del bytecode


class Bundle:
    def find_spec(self, name: str, *_: object) -> object:
        spec = sys.modules["_frozen_importlib"].ModuleSpec
        return spec(name, self, is_package=modules[name][0]) if name in modules else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        exec(marshal.loads(modules[vars(module)["__name__"]][1]), vars(module))


sys.meta_path.insert(0, Bundle())  # type: ignore[arg-type]
__import__("_reprise.supervisor").supervisor.main(order)
