"""What a piece of code says that it will do. This is advice: the sandbox is the wall."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator

KINDS = ("tools", "imports", "hosts", "paths", "subprocesses", "dynamic")
MOST_ITEMS = 100
MOST_CHARACTERS = 200

URL = re.compile(
    r"\b[a-z][a-z0-9+]{1,9}://(?:[^\s/?#@'\"]{0,200}@)?([^\s/?#'\"<>]+)", re.IGNORECASE
)
PATH = re.compile(r"(?:/|\.\.?/|~/)[\w.][^\s]*")
CONNECTS = re.compile(r"(?:HTTPS?Connection|create_connection|connect|SMTP\w*|FTP\w*|getaddrinfo)")
OPENS = re.compile(
    r"(?:\w+\.)*(?:open|Path|savefig|(?:read|to)_(?:csv|json|excel|parquet|pickle))"
    r"|sqlite3\.connect|shutil\.\w+|glob\.i?glob"
    r"|os\.(?:listdir|scandir|walk|remove|unlink|rename|replace|mkdir|makedirs|rmdir|chdir|chmod)"
)
SPAWNS = re.compile(
    r"subprocess\.(?:run|call|check_\w+|Popen|get\w*output)|os\.(?:system|popen|fork\w*)"
    r"|os\.(?:exec|spawn|posix_spawn)\w*|pty\.\w+|asyncio\.create_subprocess_\w+"
    r"|multiprocessing\.(?:Process|Pool)|concurrent\.futures\.ProcessPoolExecutor"
)
DYNAMIC = re.compile(
    r"(?:builtins\.)?(?:eval|exec|compile|__import__|globals)|importlib\.(?:import_module|reload)"
    r"|runpy\.\w+|(?:pickle|marshal)\.loads?|ctypes\.\w+"
)

# For each kind, how often each item is named.
Preview = dict[str, Counter[str]]


def walk(tree: ast.AST) -> list[ast.AST]:
    """As `ast.walk`, which takes three times as long, but without `Load`, `Store` and `Del`."""
    nodes = [tree]
    for node in nodes:
        for name in node._fields:
            value = getattr(node, name, None)
            if type(value) is list:
                nodes += [item for item in value if isinstance(item, ast.AST)]
            elif name != "ctx" and isinstance(value, ast.AST):
                nodes.append(value)
    return nodes


def literal(node: ast.AST) -> str | None:
    """The text that an argument spells out, with … for the parts that are computed."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else None
    if isinstance(node, ast.JoinedStr):
        return "".join(literal(part) or "…" for part in node.values)
    if isinstance(node, ast.List | ast.Tuple) and node.elts:
        return " ".join(literal(part) or "…" for part in node.elts)
    return None


def dotted(node: ast.AST, aliases: dict[str, str]) -> str:
    """The full name of `a.b.c`, through imports; only its attributes if it starts otherwise."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    parts.append(aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "_")
    return ".".join(reversed(parts))


def read_imports(nodes: list[ast.AST], found: Preview) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            found["imports"].update(name.name for name in node.names)
            aliases |= {name.asname: name.name for name in node.names if name.asname}
        elif isinstance(node, ast.ImportFrom) and node.module:
            found["imports"][node.module] += 1
            aliases |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
    return aliases


def of_text(text: str) -> Iterator[tuple[str, str]]:
    for host in URL.findall(text):
        yield "hosts", host.lower()
    if PATH.fullmatch(text):
        yield "paths", text


def of_call(call: ast.Call, name: str) -> Iterator[tuple[str, str]]:
    first = call.args[0] if call.args else None
    text = literal(first) if first else None
    if SPAWNS.fullmatch(name):
        yield "subprocesses", f"{name}: {text}" if text else name
    elif name == "getattr" and len(call.args) > 1 and not isinstance(call.args[1], ast.Constant):
        yield "dynamic", name
    elif text and OPENS.fullmatch(name):
        if not URL.match(text) and not PATH.fullmatch(text):  # Those are found as text.
            yield "paths", text
    elif text and CONNECTS.fullmatch(name.rpartition(".")[2]):
        yield "hosts", text.split(" ")[0]


def find(tree: ast.AST, tools: set[str]) -> Preview:
    found: Preview = {kind: Counter() for kind in KINDS}
    nodes = walk(tree)
    aliases = read_imports(nodes, found)
    read: set[ast.AST] = set()  # Parts of something larger. A walk reaches the whole first.
    for node in nodes:
        items: list[tuple[str, str]] = []
        if node in read:
            if isinstance(node, ast.Attribute):
                read.add(node.value)
        elif isinstance(node, ast.Constant | ast.JoinedStr):
            read.update(getattr(node, "values", ()))
            items += of_text(literal(node) or "")
        elif isinstance(node, ast.Call):
            name = dotted(node.func, aliases)
            items += of_call(node, name)
            if SPAWNS.fullmatch(name):
                read.add(node.func)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            # A name counts wherever it is used, since `map(charge, cards)` calls it too.
            name = dotted(node, aliases)
            if isinstance(node, ast.Attribute):
                read.add(node.value)
            if (root := name.partition(".")[0]) in tools:
                items.append(("tools", root))
            elif DYNAMIC.fullmatch(name):
                items.append(("dynamic", name))
            elif SPAWNS.fullmatch(name):
                items.append(("subprocesses", name))
        for kind, item in items:
            found[kind][item] += 1
    return found


def spelled_in(source: str, found: Preview) -> Preview:
    """Those of `found` that code which does not parse already spells out, outside comments."""
    source = re.sub(r"(?m)(?:^|\s)#.*", "", source)
    words = Counter(re.findall(r"\w+", source))
    imported = " ".join(re.findall(r"(?m)^[ \t]*(?:import|from)\b.*", source))
    known: Preview = {kind: Counter() for kind in KINDS}
    for kind, items in found.items():
        for item, count in items.most_common(10 * MOST_ITEMS):
            name, _, command = item.partition(": ")
            if kind == "tools":
                known[kind][item] = words[item]
                continue
            if kind == "imports":
                present = re.search(rf"(?<![\w.]){re.escape(item)}(?![\w.])", imported) is not None
            elif kind in ("hosts", "paths"):
                present = all(part.lower() in source.lower() for part in item.split("…"))
            else:
                present = words[name.rpartition(".")[2]] > 0 and all(
                    part in source for part in re.split("[ …]", command)
                )
            known[kind][item] = count if present else 0
    return known


def listed(found: Preview) -> dict[str, list[str]]:
    shown: dict[str, list[str]] = {kind: [] for kind in found}
    for kind, items in found.items():
        if not items:
            continue
        names = [n if len(n) <= MOST_CHARACTERS else n[:MOST_CHARACTERS] + "…" for n in items]
        more = [f"… and {len(names) - MOST_ITEMS} more"] if len(names) > MOST_ITEMS else []
        shown[kind] = sorted(names)[:MOST_ITEMS] + more
    return shown
