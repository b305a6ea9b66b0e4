"""How the server is reached."""

import ssl
import urllib.parse
import urllib.request


def header_value(what: str, text: str) -> str:
    if not (text.isascii() and text.isprintable()) or text != text.strip():
        raise ValueError(f"{what} must be printable ASCII, with no space at either end")
    return text


def authorities_for(url: str) -> ssl.SSLContext:
    """The system's, not certifi's. They are slow to load, so plain HTTP gets none."""
    if url.startswith("https://"):
        return ssl.create_default_context()
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def proxy_for(url: str) -> str | None:
    """As urllib chooses. httpx raises for settings that do not concern this URL, such as a SOCKS
    proxy or an IPv6 range in NO_PROXY."""
    parts = urllib.parse.urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
