"""Where the arguments of an HTTP tool go in its request."""

import email
import email.policy

import pytest

from tests.support.server import Server
from tests.support.services import Recorder

ATTEMPT = """
def attempt(tool, **arguments):
    try:
        return tool(**arguments)
    except ToolError as error:
        return str(error)
"""


@pytest.fixture(scope="module")
def service():
    with Recorder() as recorder:
        yield recorder


@pytest.fixture(scope="module")
def shop(service, tmp_path_factory):
    url = service.url
    styles = ("comma", "space", "pipe", "brackets", "spread", "json")
    tools = {
        "find": {
            "url": url + "/shops/{shop}/orders?tenant=a&q={q}",
            "method": "GET",
            "arguments": {style: {"in": "query", "style": style} for style in styles}
            | {"size": {"in": "query", "name": "page[size]"}},
        },
        "refund": {
            "url": url + "/orders/{order}/refunds",
            "identity": ["order"],
            "arguments": {
                "etag": {"in": "header", "name": "If-Match"},
                "dry": "query",
                "from_": {"in": "field", "name": "from"},
            },
        },
        "remove": {
            "url": url + "/files/{path}",
            "method": "DELETE",
            "arguments": {"path": {"in": "path", "slashes": True}},
        },
        "pay": {"url": url + "/pay", "body": "form"},
        "upload": {"url": url + "/upload", "body": "multipart", "arguments": {"scans": "file"}},
        "replace": {"url": url + "/list", "method": "PUT", "arguments": {"items": "body"}},
        "store": {
            "url": url + "/blob",
            "method": "PATCH",
            "body": "raw",
            "content_type": "text/csv",
            "arguments": {"data": "body"},
        },
    }
    server = Server(tmp_path_factory.mktemp("shop"), {"tools": tools}).start()
    yield server
    server.stop()


def play(shop, service, code):
    service.requests.clear()
    run = shop.script(ATTEMPT + code, tools=list(shop.config["tools"]))
    assert run["status"] == "succeeded", shop.steps(run)
    return run


def test_each_argument_goes_to_its_place(shop, service):
    run = play(
        shop,
        service,
        r"""
find(shop="é ?#%;", q="a&b=/", size=7.0, tag=["x", "y"], on=True, skip=None, near={"lat": 1})
find(shop=1, q="", comma=["a,b", 2], space=[1, 2], pipe=[1, 2], brackets=[{"k": "v"}, 3],
     spread={"color": "red"}, json={"a": [1]})
refund(order=7, etag='"v1"', dry=False, from_="me", cents=10**30, note=None)
refund(order=7, cents=2)
remove(path="a/b.txt", force=True)
pay(amount=5, card={"name": "A B"}, tags=["x", "y"])
upload(title="a\r\n--b", meta={"n": 1},
       scans=["plain", {"filename": 'x"\r\n.png', "content_type": "image/png",
                        "body_base64": "AP8="}])
replace(items=[1, 2], why="new")
store(data="a,b\n")
final_answer(0)
""",
    )
    assert [(r.method, r.path) for r in service.requests] == [
        (
            "GET",
            "/shops/%C3%A9%20%3F%23%25%3B/orders?tenant=a&q=a%26b%3D%2F"
            "&page%5Bsize%5D=7&tag=x&tag=y&on=true&near%5Blat%5D=1",
        ),
        (
            "GET",
            "/shops/1/orders?tenant=a&q=&comma=a%2Cb,2&space=1%202&pipe=1%7C2"
            "&brackets%5B0%5D%5Bk%5D=v&brackets%5B1%5D=3&color=red&json=%7B%22a%22%3A%5B1%5D%7D",
        ),
        ("POST", "/orders/7/refunds?dry=false"),
        ("DELETE", "/files/a%2Fb.txt?force=true"),
        ("POST", "/pay"),
        ("POST", "/upload"),
        ("PUT", "/list?why=new"),
        ("PATCH", "/blob"),
    ]
    assert [call["effect"] for call in shop.calls(run)] == ["read"] * 2 + ["write"] * 7
    found, _, refund, remove, pay, upload, replace, store = service.requests
    assert (found.body, found.headers["Idempotency-Key"]) == (b"", None)
    assert refund.json == {"from": "me", "cents": 10**30, "note": None}
    assert refund.headers["If-Match"] == '"v1"'
    assert (remove.body, remove.headers["Content-Type"]) == (b"", None)
    assert remove.headers["Idempotency-Key"]
    assert pay.body == b"amount=5&card%5Bname%5D=A%20B&tags=x&tags=y"
    assert pay.headers["Content-Type"] == "application/x-www-form-urlencoded"
    head = f"Content-Type: {upload.headers['Content-Type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + upload.body, policy=email.policy.HTTP).iter_parts()
    assert [
        (p.get_filename(), p.get_content_type(), p.get_payload(decode=True)) for p in parts
    ] == [
        (None, "text/plain", b"a\r\n--b"),
        (None, "application/json", b'{"n":1}'),
        ("scans", "application/octet-stream", b"plain"),
        ("x%22%0D%0A.png", "image/png", b"\0\xff"),
    ]
    assert replace.json == [1, 2]
    assert (store.body, store.headers["Content-Type"]) == (b"a,b\n", "text/csv")


def test_no_argument_leaves_its_place(shop, service):
    cases = {
        'refund, order=".."': 'may not be "." or ".."',
        'refund, order="."': 'may not be "." or ".."',
        'refund, order="..;x"': 'may not be "." or ".."',
        'refund, order="7/cancel"': "may not hold a slash",
        r'refund, order="7\\cancel"': "may not hold a slash",
        'refund, order=["a/b"]': "may not hold a slash",
        'refund, order=""': "may not be empty",
        r'refund, order="7\0"': "control character",
        "refund, cents=1": "order: is required",
        r'refund, order=1, etag="a\r\nX-Admin: 1"': "no control character",
        'refund, order=2, **{"from": "x"}': '"from" is not for this argument',
        'remove, path="a/../b"': 'may not be "." or ".."',
        'find, shop=1, q=1, tenant="b"': '"tenant" is not for this argument',
        'find, shop=1, q=1, spread={"tenant": "b"}': '"tenant" is not for this argument',
        'find, shop=1, q=1, spread={"user": 2}, user=1': '"user" is not for this argument',
        'find, shop=1, q=1, page={"size": 9}': '"page[size]" is not for this argument',
        'find, shop=1, q=1, text="x" * 70000': "more than 64 KiB",
        'upload, scans={"body_base64": "!"}': "a valid",
        r'upload, scans={"text": "", "content_type": "a\nb"}': "control character",
    }
    attempts = ", ".join(f"attempt({case})" for case in cases)
    run = play(shop, service, f"final_answer([{attempts}])")
    for (case, words), said in zip(cases.items(), run["answer"], strict=True):
        assert words in said, case
    assert service.requests == []
    assert {call["error"]["code"] for call in shop.calls(run)} == {"invalid_arguments"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"url": "http://{user}@127.0.0.1/"}, "tools.t.url: "),
        ({"method": "get"}, "tools.t.method: "),
        ({"arguments": {"id": "path"}}, "has its name in braces"),
        ({"arguments": {"Host": "header"}}, "not a header that an argument may set"),
        ({"arguments": {"Key": "header"}, "headers": {"key": "1"}}, "not a header that"),
        ({"arguments": {"a": "body", "b": "field"}}, "leaves no room"),
        ({"arguments": {"a": "file"}}, "multipart"),
        ({"url": "http://127.0.0.1/{id}", "parameters": {"properties": {"key": {}}}}, "id: is not"),
    ],
)
def test_a_route_that_cannot_work_is_refused(tmp_path, settings, words):
    server = Server(tmp_path, {"tools": {"t": {"url": "http://127.0.0.1/"} | settings}})
    with pytest.raises(AssertionError):
        server.start()
    assert server.process.wait() != 0
    assert words in server.log
