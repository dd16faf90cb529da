"""Fetching a recipe over https."""

import re
import time
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from ftpipe.pipeline.errors import InputError, first_line

MAX_BYTES = 1 << 20
_SECONDS, _MOST_REDIRECTS = 30.0, 5
_REDIRECTS = (301, 302, 303, 307, 308)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


@dataclass(frozen=True)
class Fetched:
    # Where the redirects ended, which is what the recipe's relative names refer to.
    url: str
    content: bytes


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def without_secrets(url: str) -> str:
    """Strip the user name and the query, which can hold a token."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0])


def name_in(url: str) -> str:
    """Return the recipe's name in a URL, made safe for a folder's name."""
    return re.sub(r"[^\w-]+", "_", PurePosixPath(unquote(urlsplit(url).path)).stem).strip("_-")[:60] or "recipe"


def linked_from(url: str, name: str) -> str | None:
    """Return the address that a recipe at `url` means by `name`, or None if that is on another server."""
    try:
        linked = urljoin(url, name)
        return linked if urlsplit(linked)[:2] == urlsplit(url)[:2] else None
    except ValueError:
        return None


def fetch(url: str) -> Fetched:
    from http.client import HTTPException
    from ssl import SSLCertVerificationError

    asked, deadline = without_secrets(url), time.monotonic() + _SECONDS
    try:
        for hop in range(_MOST_REDIRECTS + 1):
            if urlsplit(url).scheme != "https" or "@" in urlsplit(url).netloc:
                which = f"{asked} redirects to {without_secrets(url)}, which" if hop else asked
                raise InputError(
                    f"The recipe {which} is not an https address without a password. "
                    "Give one, or download the file and give its path."
                )
            with _opener().open(url, timeout=_SECONDS) as response:
                if response.status in _REDIRECTS and (location := response.headers.get("Location")):
                    url = urljoin(url, location)
                    continue
                return Fetched(url, _content(response, asked, deadline))
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, SSLCertVerificationError):
            raise InputError(
                f"Cannot fetch the recipe {asked}: its certificate is not trusted ({cause.verify_message}). "
                "For your organisation's own authority, set SSL_CERT_FILE."
            ) from None
        problem = first_line(cause if isinstance(cause, Exception) else error).replace(url, asked)
        raise InputError(f"Cannot fetch the recipe {asked}: {problem}. Check the address and the connection.") from None
    raise InputError(f"The recipe {asked} redirects more than {_MOST_REDIRECTS} times. Give its final address.")


def _opener() -> Any:
    """Build an opener for HTTP alone. urllib's usual one also reads file: and ftp:, and hides redirects."""
    from urllib.request import HTTPSHandler, OpenerDirector, ProxyHandler

    opener = OpenerDirector()
    opener.add_handler(ProxyHandler())
    opener.add_handler(HTTPSHandler())
    return opener


def _content(response: Any, asked: str, deadline: float) -> bytes:
    if response.status != 200:
        raise InputError(f"Cannot fetch the recipe {asked}: the server answers {response.status}. Check the address.")
    content = b""
    while len(content) <= MAX_BYTES and (block := response.read1(1 << 16)):
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        content += block
    # Half a recipe is often valid YAML.
    if response.length and len(content) <= MAX_BYTES:
        raise ConnectionError("the answer was cut short")
    if re.match(rb"\s*<(!doctype|html)", content, re.IGNORECASE):
        raise InputError(f"{asked} is a web page, not a recipe. Give the address of the raw file.")
    return content
