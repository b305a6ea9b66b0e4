"""OpenAPI documents as tools, and sets of tools that are too large for a prompt."""

import json
import sys

import pytest

from tests.support.calling import calls, final
from tests.support.pages import Visitor
from tests.support.server import PATIENCE, ROOT, Server
from tests.support.services import Model, Recorder, block

SHOP = (ROOT / "tests/fuzz/seeds/openapi/shop.yaml").read_text()
THINGS = [f"thing{number}" for number in range(150)] + ["invoice"]
LARGE = {
    "openapi": "3.1.0",
    "info": {"title": "Warehouse 😀"},
    "paths": {
        f"/{thing}/{{id}}": {
            method: {
                "operationId": f"{verb}_{thing}",
                "tags": ["billing" if thing == "invoice" else "stock"],
                "summary": f"{verb} one {thing}",
                "parameters": [
                    {"name": "id", "in": "path", "schema": {"type": "integer", "minimum": 1}},
                    {"name": "tenant", "in": "query", "schema": {"type": "string"}},
                ],
            }
            for method, verb in (("get", "read"), ("delete", "remove"))
        }
        for thing in THINGS
    },
}


@pytest.fixture(scope="module")
def service():
    with Recorder() as recorder:
        yield recorder


@pytest.fixture(scope="module")
def scripted():
    with Model() as model:
        yield model


@pytest.fixture(scope="module")
def host(service, scripted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("openapi")

    def saved(name, content):
        (folder / name).write_bytes(content)
        return {"type": "openapi", "spec": str(folder / name), "base_url": service.url}

    service.documents["/shop.yaml"] = SHOP.encode()
    url = f"{service.url}/shop.yaml"
    windows = (SHOP + "---\n").replace("\n", "\r\n")
    tools = {
        "shop": {
            "type": "openapi",
            "spec": url,
            "base_url": f"{service.url}/api/?tenant=a",
            "headers": {"X-Key": {"env": "SHOP_KEY"}},
            "overrides": {
                "refund": {"identity": ["id"]},
                "addPhoto": {"name": "photograph", "approval": True},
                "knot": {"effect": "read"},
            },
        },
        "some": {"type": "openapi", "spec": url, "prefix": "some_"}
        | {"tags": ["money"], "tools": ["addPet"]},
        "plain": saved("plain.yaml", SHOP.encode()) | {"prefix": "plain_"},
        "marked": saved("marked.yaml", windows.encode("utf-8-sig")) | {"prefix": "marked_"},
        "wide": saved("wide.yaml", windows.encode("utf-16")) | {"prefix": "wide_"},
        "large": saved("large.json", json.dumps(LARGE, indent="\t").encode("utf-16")),
    }
    chores = {
        "command": sys.executable,
        "args": ["-S", str(ROOT / "tests/support/mcp_stand_in.py"), "--large"],
        "start_timeout_seconds": PATIENCE,
    }
    config = {
        "models": {"default": scripted.config()},
        "tools": tools,
        "mcp_servers": {"chores": chores},
    }
    server = Server(folder, config, {"SHOP_KEY": "shop-secret"}).start()
    server.fetches = list(service.requests)
    yield server
    server.stop()


def sent(service):
    lines = [f"{request.method} {request.path}" for request in service.requests]
    service.requests.clear()
    return lines


def pinned(host, run):
    return {tool["name"]: tool for tool in host.events(run)[0]["data"]["tools"]}


def test_operations_are_typed_functions(host, service, scripted):
    service.requests.clear()
    code = """
listOrders("no", page_size=2, ids=[1, 2], X_Trace="t")
replace_order(7, [{"count": 9, "part": {"part": None}}], body_id=8, note=None)
delete_orders_by_id(id=7)
refund(id=7, cents=5, from_="a b")
refund(id=7, cents=6)
addPet(body={"lives": 9})
knot(knot="k")
some_refund(id=1)
errors = []
for wrong in (lambda: listOrders("no", page_size=0), lambda: listOrders("dk"), listOrders,
              lambda: replace_order(7, [{"part": {"count": 10}}]), lambda: addPet(body={})):
    try:
        wrong()
    except ToolError as error:
        errors.append(str(error).partition(": ")[2])
final_answer(errors)"""
    task = scripted.task(block(code))
    run = host.run(task=task, agent={"tools": ["shop", "some"]})
    assert run["answer"] == [
        "page_size: expected more than 0",
        'country: expected one of ["se","no"]',
        "country: is required",
        "lines[0].part.count: expected at most 9",
        "body.lives: is required",
    ]
    listing, replacing, _, refunding, pet, _, other = service.requests
    assert sent(service) == [
        "GET /api/orders?tenant=a&country=no&page%5Bsize%5D=2&ids=1,2",
        "PUT /api/orders/7?tenant=a",
        "DELETE /api/orders/7?tenant=a",
        "POST /api/orders/7/refunds?tenant=a",
        "POST /api/pets?tenant=a",
        "PATCH /api/pets?tenant=a&knot=k",
        "POST /v1/orders/1/refunds",
    ]
    assert (listing.headers["X-Trace"], listing.headers["X-Key"]) == ("t", "shop-secret")
    assert [r.headers["X-Key"] for r in (*host.fetches, other)] == ["shop-secret", None, None]
    lines = [{"count": 9, "part": {"part": None}}]
    assert replacing.json == {"lines": lines, "id": 8, "note": None}
    assert refunding.body == b"cents=5&from=a%20b"
    assert pet.headers["Content-Type"] == "application/vnd.pet+json"
    tools = pinned(host, run)
    assert [name for name in tools if tools[name]["effect"] == "read"] == ["listOrders", "knot"]
    assert [name for name in tools if name.startswith("some_")] == ["some_refund", "some_addPet"]
    prompt = scripted.conversations(task)[0][0]["content"]
    assert (
        'def listOrders(country: Literal["se", "no"], page_size: int = ..., ids: list[int] = ..., '
        'X_Trace: str = ...):\n    """List orders\n    The newest come first.\n'
        '    Returns list[{"id": int, "created": str, "note": str | None, "lines": list[{"count": '
    ) in prompt
    assert "search_tools" not in prompt

    run = host.script("photograph(photo='x')", tools=["photograph"])
    assert (run["waiting"]["reason"], service.requests) == ("approval", [])
    host.decide(run, "approve")
    assert b'name="photo"; filename="photo"' in service.requests[0].body


def test_an_operation_that_is_left_out_is_named_with_its_reason(host):
    for words in (
        "trace is left out: TRACE is not supported",
        r"elsewhere is left out: the reference \"common.yaml#/id\" leaves the document",
        r"dangling is left out: the reference \"#/components/requestBodies/None\" points to",
        "replace_order is left out: its name is taken",
        "far is left out: it has a server of its own",
        "delete_left_out is left out: it needs the cookie session",
        "offers 7 of 13 operations",
    ):
        assert f"tools.shop: {words}" in host.log


def test_the_browser_offers_an_api_as_one_choice(host):
    browser = Visitor(host)
    browser.sign_in()
    offered = {box["value"] for box in browser.open("/runs/new").find("input", name="tools")}
    assert {"shop", "large", "task42"} <= offered
    assert not {"refund", "read_invoice"} & offered


def test_a_document_saved_on_windows_gives_the_same_tools(host):
    plain, marked, wide = (
        [
            (name.removeprefix(entry), tool["description"], tool["parameters"])
            for name, tool in pinned(host, host.script("1", tools=[entry])).items()
        ]
        for entry in ("plain", "marked", "wide")
    )
    assert len(plain) == 7
    assert plain == marked == wide


def test_a_large_api_is_searched_and_not_listed(host, service, scripted):
    service.requests.clear()
    task = scripted.task(
        block("print(search_tools('remove invoices', limit=2))\nhelp(remove_invoice)\nhelp(len)"),
        block("help('read_thing7')\nread_thing7(1, None)\nfinal_answer(remove_invoice(3))"),
    )
    agent = {"tools": ["large", "refund"], "bind": {"remove_invoice": {"tenant": "ours"}}}
    run = host.run(task=task, agent=agent)
    assert run["answer"] == {"ok": True}
    assert sent(service) == ["GET /thing7/1", "DELETE /invoice/3?tenant=ours"]
    system, *_, observed = (message["content"] for message in scripted.conversations(task)[1])
    assert "- large (Warehouse 😀): 302 functions, on billing, stock" in system
    assert "def refund(" in system
    assert "thing7" not in system
    assert (
        "remove_invoice(id)  # write: remove one invoice\n"
        "read_invoice(id, ...)  # read one invoice\n"
        "And 150 more that match less well.\n\n"
        'def remove_invoice(id: int):  # write\n    """remove one invoice\n    id: (minimum 1)'
    ) in observed
    assert "Return the number of items" in observed
    assert "description" not in pinned(host, run)["read_thing7"]
    assert host.replay(run)["answer"] == run["answer"]
    assert service.requests == []


def test_a_large_mcp_server_is_searched_too_and_help_outlives_a_crash(host, scripted):
    task = scripted.task(
        block("ask, found = help, search_tools('chore42')"),
        block("ask_user('Go on?')\nask(task42)\nfinal_answer([found[:24], task42()['name']])"),
    )
    run = host.run(task=task, agent={"tools": ["chores", "ask_user"]})
    host.kill()
    host.start()
    run = host.decide(run, "answer", answer="yes")
    assert run["answer"] == ["task42()  # write: Does ", "task42"]
    assert host.steps(run)[-1]["stdout"].startswith("def task42(**arguments):  # write")
    system = scripted.conversations(task)[0][0]["content"]
    assert "- chores: 101 functions: odd, task0, task1," in system
    assert "Does chore" not in system


def test_a_model_that_calls_tools_reaches_a_large_api(host, service, scripted):
    service.requests.clear()
    task = scripted.task(
        calls(("search_tools", {"query": "invoice"}), ("describe_tool", {"name": "refund"})),
        calls(
            ("call_tool", {"name": "remove_invoice", "arguments": {"id": "4"}}),
            ("call_tool", {"name": "read_invoice", "arguments": {"id": 0}}),
            ("call_tool", {"name": "refund", "arguments": {"id": 1}}),
        ),
        final(1),
    )
    run = host.run(task=task, agent={"tools": ["large"], "style": "tool_calling"})
    assert sent(service) == ["DELETE /invoice/4"]
    offered = [tool["function"]["name"] for tool in scripted.requests[-1].json["tools"]]
    assert offered == ["search_tools", "describe_tool", "call_tool", "final_answer"]
    results = [m["content"] for m in scripted.conversations(task)[-1] if m["role"] == "tool"]
    expected = ("read_invoice(id", "no function named refund", "true", "at least 1", "named refund")
    for words, result in zip(expected, results, strict=True):
        assert words in result
    writes = [call["target"] for call in host.calls(run) if call["effect"] == "write"]
    assert writes == ["remove_invoice"]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
TANGLE = ("openapi: 3.0.0\nx: {description: " + "long " * 20_000 + "}\npaths:\n") + "".join(
    f"  /{n}: {{get: {{parameters: [$ref: '#/x']}}}}\n" for n in range(500)
)
REFUSED = {
    "too much work to follow": (TANGLE, {}),
    "anchors and aliases copy more than 16 MiB": (LAUGHS, {}),
    "line 1, column 131: nests deeper than 128": ("a: " + "[" * 100_000, {}),
    "line 2, column 1: not valid YAML": ("a:\n\tb: 1", {}),
    'line 2, column 1: the key "a" appears twice': ("a: 1\na: 2", {}),
    "has a %TAG directive": ("%TAG !a! tag:a\n---\n" + SHOP, {}),
    "its path has more than 2048": (
        "openapi: 3.0.0\npaths:\n  ? /" + "{" * 3000 + "\n  : {get: {}}",
        {},
    ),
    "inside its own": ("a: &a [*a]", {}),
    "line 2": ('{"openapi": "3.0.0",\n/* why */ "paths": {}}', {}),
    "is Swagger 2.0": ("swagger: '2.0'", {}),
    'overrides: the document has no "refunds"': (SHOP, {"overrides": {"refunds": {}}}),
    "refund.identity.order: is not": (SHOP, {"overrides": {"refund": {"identity": ["order"]}}}),
    'is required with "headers"': (SHOP, {"base_url": None, "headers": {"Key": "k"}}),
    "larger than": (None, {}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_bad_entry_stops_the_server_with_its_cause(tmp_path, words):
    text, settings = REFUSED[words]
    with (tmp_path / "api").open("w") as file:
        file.write(text) if text else file.truncate(33 << 20)
    entry = {"type": "openapi", "spec": str(tmp_path / "api"), "base_url": "http://127.0.0.1"}
    server = Server(tmp_path, {"tools": {"api": entry | settings}})
    with pytest.raises(AssertionError):
        server.start()
    assert server.process.wait() != 0
    assert words in server.log
