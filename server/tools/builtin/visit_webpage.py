"""The built-in tool visit_webpage. It runs in the sandbox, so each hop is a checked call."""

import re
import urllib.error
import urllib.request
from html.parser import HTMLParser
from urllib.parse import quote, urljoin, urlsplit

HIDDEN = {"script", "style", "noscript", "template", "svg", "iframe", "select"}
BLOCKS = {"p", "div", "section", "article", "header", "footer", "main", "nav", "aside", "title"}
BLOCKS |= {"ul", "ol", "dl", "table", "blockquote", "figure", "form", "hr"}
HEADINGS = {f"h{level}": "#" * level for level in range(1, 7)}
MARKS = {"b": "**", "strong": "**", "i": "*", "em": "*", "code": "`"}
DECLARED_CHARSET = re.compile(rb"""<meta[^>]{0,200}charset=["']?([\w-]+)""", re.IGNORECASE)


class Markdown(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url
        self.parts: list[str] = []
        self.hidden_by = ""
        self.verbatim = False
        self.link = ""
        self.gap = ""  # White space that is owed before the next text.

    def separate(self, gap: str) -> None:
        self.gap = max(self.gap, gap, key=["", " ", "\n", "\n\n"].index)

    def write(self, text: str) -> None:
        if self.parts and not (self.gap == " " and self.parts[-1].endswith((" ", "["))):
            self.parts.append(self.gap)
        self.parts.append(text)
        self.gap = ""

    def absolute(self, reference: str | None) -> str:
        try:
            url = urljoin(self.url, reference) if reference and reference[0] != "#" else ""
        except ValueError:
            return ""
        return url if url.startswith(("http:", "https:", "mailto:")) else ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if self.hidden_by or tag in HIDDEN:
            self.hidden_by = self.hidden_by or tag
        elif self.verbatim:
            self.parts.append("\n" if tag == "br" else "")
        elif tag in BLOCKS:
            self.separate("\n\n")
        elif tag in HEADINGS or tag == "pre":
            self.separate("\n\n")
            self.verbatim = tag == "pre"
            self.write("```\n" if self.verbatim else f"{HEADINGS[tag]} ")
        elif tag in ("br", "tr", "dt", "dd"):
            self.separate("\n")
        elif tag in ("li", "td", "th"):
            self.separate("\n" if tag == "li" else " ")
            self.write("- " if tag == "li" else "| ")
        elif tag in MARKS:
            self.write(MARKS[tag])
        elif tag == "a" and (link := self.absolute(given.get("href"))):
            self.link = link
            self.write("[")
        elif tag == "img" and given.get("alt"):
            self.write(f"![{given['alt']}]({self.absolute(given.get('src'))})")

    def handle_endtag(self, tag: str) -> None:
        if self.hidden_by:
            self.hidden_by = "" if tag == self.hidden_by else self.hidden_by
        elif self.verbatim:
            if tag == "pre":
                self.verbatim = False
                self.write("\n```")
                self.separate("\n\n")
        elif tag in BLOCKS or tag in HEADINGS:
            self.separate("\n\n")
        elif tag in MARKS:
            self.parts.append(MARKS[tag])
        elif tag == "a" and self.link:
            self.parts.append(f"]({self.link})")
            self.link = ""

    def handle_data(self, data: str) -> None:
        if self.hidden_by:
            return
        if self.verbatim:
            self.write(data)
            return
        self.separate(" " if data[:1].isspace() else "")
        if words := " ".join(data.split()):
            self.write(words)
            self.separate(" " if data[-1].isspace() else "")


def decode(body: bytes, charset: str | None) -> str:
    declared = DECLARED_CHARSET.search(body[:2048])
    try:
        text = body.decode(charset or (declared[1].decode() if declared else "utf-8"), "replace")
    except LookupError:
        text = body.decode(errors="replace")
    return text.removeprefix("\ufeff")


def visit_webpage(url: str, max_characters: int = 40000) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"visit_webpage() takes an http or https URL, not {url!r}")
    address = parts._replace(netloc=parts.netloc.encode("idna").decode()).geturl()
    request = urllib.request.Request(
        quote(address, safe="%/:?#[]@!$&'()*+,;="),
        headers={"User-Agent": "Reprise", "Accept": "text/html, text/*;q=0.9, */*;q=0.5"},
    )
    try:
        with urllib.request.urlopen(request) as response:
            body, headers, url = response.read(), response.headers, response.url
    except urllib.error.HTTPError as error:
        raise OSError(f"{error.url} gave HTTP {error.code}: {error.reason}") from None
    kind = headers.get_content_type()
    if not kind.startswith("text/") and not kind.endswith(("json", "xml")):
        raise ValueError(f"{url} is {kind}, not text; download it with urllib instead")
    text = decode(body, headers.get_content_charset())
    if "html" in kind:
        page = Markdown(url)
        page.feed(text)
        page.close()
        text = "".join(page.parts).strip()
    if len(text) > max_characters:
        return f"{text[:max_characters]}\n\n[Cut after {max_characters} of {len(text)} characters.]"
    return text
