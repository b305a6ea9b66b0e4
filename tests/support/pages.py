"""A visitor to the run browser that reads pages and sends their forms as a browser would."""

from dataclasses import dataclass, field
from html.parser import HTMLParser
from urllib.parse import urlencode

from tests.support.server import KEY

# Step code that leaves a bar chart of `totals` in /outputs/chart.png.
CHART = """import struct, zlib
def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
def dot(x, y):
    return b"\\x3b\\x5b\\xdb" if x % 80 > 20 and 120 - y < totals[x // 80] else b"\\xff" * 3
rows = b"".join(b"\\0" + b"".join(dot(x, y) for x in range(240)) for y in range(120))
head = struct.pack(">IIBBBBB", 240, 120, 8, 2, 0, 0, 0)
with open("/outputs/chart.png", "wb") as file:
    file.write(b"\\x89PNG\\r\\n\\x1a\\n" + chunk(b"IHDR", head))
    file.write(chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
"""


@dataclass
class Form:
    action: str
    fields: dict = field(default_factory=dict)


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.status, self.headers = response.status, response.headers
        self.source = response.body.decode()
        self.elements, self.forms, self.pieces = [], [], []
        self.open_field = None
        self.feed(self.source)
        self.text = "".join(self.pieces)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.elements.append((tag, attrs))
        if tag == "form":
            self.forms.append(Form(attrs["action"]))
        elif tag == "input" and (attrs.get("type") != "checkbox" or "checked" in attrs):
            self.forms[-1].fields[attrs["name"]] = attrs.get("value", "")
        elif tag in ("textarea", "select"):
            self.open_field = attrs["name"]
            self.forms[-1].fields[self.open_field] = ""
        elif tag == "option" and "selected" in attrs:
            self.forms[-1].fields[self.open_field] = attrs["value"]

    def handle_endtag(self, tag):
        if tag == "textarea":
            fields = self.forms[-1].fields
            fields[self.open_field] = fields[self.open_field].removeprefix("\n")
        if tag in ("textarea", "select"):
            self.open_field = None

    def handle_data(self, data):
        if self.open_field and self.lasttag == "textarea":
            self.forms[-1].fields[self.open_field] += data
        else:
            self.pieces.append(data)

    def find(self, tag, **wanted):
        return [a for t, a in self.elements if t == tag and wanted.items() <= a.items()]

    def form(self, ending):
        return next(form for form in self.forms if form.action.endswith(ending))

    @property
    def refreshes(self):
        return bool(self.find("meta", **{"http-equiv": "refresh"}))

    @property
    def location(self):
        assert self.status == 303, self.text
        return self.headers["Location"]


class Visitor:
    def __init__(self, server):
        self.server = server
        self.cookie = None

    def fetch(self, method, path, body=None, headers=None):
        sent = ({"Cookie": self.cookie} if self.cookie else {}) | (headers or {})
        response = self.server.request(method, path, body, sent, key=None)
        if cookie := response.headers["Set-Cookie"]:
            self.cookie = cookie.split(";")[0]
        return response

    def open(self, path, status=200):
        page = Page(self.fetch("GET", path))
        assert page.status == status, page.text
        return page

    def show(self, run, rest=""):
        return self.open(f"/runs/{run['id']}{rest}")

    def send(self, form, headers=None, **typed):
        fields = [
            (name, value.replace("\r\n", "\n").replace("\r", "\n").replace("\n", "\r\n"))
            for name, values in (form.fields | typed).items()
            for value in (values if isinstance(values, list) else [values])
        ]
        sent = {"Content-Type": "application/x-www-form-urlencoded"} | (headers or {})
        return Page(self.fetch("POST", form.action, urlencode(fields).encode(), sent))

    def submit(self, form, **typed):
        """Sends a form that leads to a run, and returns that run once it has settled."""
        location = self.send(form, **typed).location
        return self.server.wait({"id": location.removeprefix("/runs/").split("#")[0]})

    def sign_in(self):
        assert self.send(Form("/sign-in"), key=KEY).location == "/overview"
        return self
