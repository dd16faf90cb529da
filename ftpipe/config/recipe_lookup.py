"""Finding a recipe's file, or fetching it over https, and parsing it within limits on its size and depth."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftpipe.config import RECIPES
from ftpipe.config.schema import ABOUT, refuse_huge_integers
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError, did_you_mean, first_line

SUFFIXES = (".yaml", ".yml")
DEEPEST = 30
MAX_BYTES = 1 << 20
MOST_VALUES = 10_000
_SECONDS, _MOST_REDIRECTS = 30.0, 5
_REDIRECTS = (301, 302, 303, 307, 308)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# The first sentence of an opening comment, which describes a recipe that states no purpose.
_OPENING_SENTENCE = re.compile(r"(?:# *yaml-language-server:.*\n)?# *(?!yaml-language-server:)(.+?)(?:\. |$)", re.M)


def recipe_folders(config_dir: Path | None) -> list[Path]:
    own = [config_dir / "recipe", config_dir / "recipes"] if config_dir else []
    return [*own, Path("recipes"), RECIPES]


def recipe_names(folders: Sequence[Path]) -> list[str]:
    return sorted({path.stem for folder in folders for path in folder.glob("*") if path.suffix in SUFFIXES})


def find_recipe(name: str, folders: Sequence[Path], beside: Path = Path()) -> Path:
    """Return a recipe's file. `name` is either a path relative to `beside`, or the name of a recipe in `folders`."""
    path = beside / user_path(name)
    candidates = [path] if path.suffix in SUFFIXES or "/" in name else []
    candidates += [folder / f"{name}{suffix}" for folder in folders for suffix in ("", *SUFFIXES)]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    known = recipe_names(folders)
    raise InputError(
        f"There is no recipe {name}.{did_you_mean(name, known)} Give the path or https address of a YAML file, "
        f"or one of: {', '.join(known)}."
    )


def read_recipe(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {first_line(error)}.") from None


def describe_recipe(path: Path) -> tuple[str, str]:
    """Return a recipe's stated purpose and memory requirement, or an error message if the file is invalid."""
    try:
        content = read_recipe(path)
        about = checked_about(parse_recipe(content, path).get("about", {}), f"in recipe {path}")
    except InputError as error:
        return f"Broken. {error}", ""
    comment = _OPENING_SENTENCE.match(_decoded(content))
    return about.get("purpose") or (comment[1].rstrip(".:\r") if comment else ""), about.get("memory", "")


def parse_recipe(content: bytes, place: object) -> dict[Any, Any]:
    if len(content) > MAX_BYTES:
        raise InputError(f"The recipe {place} is over 1 MB. Is it a data file? Those go in data.path.")
    try:
        text = _decoded(content)
        if excess := _excess_in(text):
            raise InputError(f"The recipe {place} {excess}.")
        tree = OmegaConf.to_container(OmegaConf.create(text), resolve=False)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"The recipe {place}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError, RecursionError, AssertionError) as error:
        raise InputError(f"Cannot read the recipe {place}: {first_line(error)}.") from None
    if not isinstance(tree, dict):
        raise InputError(f"The recipe {place} must be a mapping of settings, such as 'train: {{lr: 1e-4}}'.")
    if not tree:
        raise InputError(f"The recipe {place} is empty, so the run would train the defaults. Check the file.")
    refuse_huge_integers(tree, f"in recipe {place}")
    return tree


def _excess_in(text: str) -> str:
    """Say why YAML would take minutes or gigabytes to load, having read no more of it than that takes."""
    values = 0
    for event, depth in _events(text):
        values += isinstance(event, yaml.NodeEvent)
        if depth > DEEPEST or (isinstance(event, yaml.ScalarEvent) and interpolates_too_deeply(event.value)):
            return f"is nested over {DEEPEST} levels deep. Check its brackets"
        if isinstance(event, yaml.AliasEvent):
            return "uses a YAML alias (*name). Use ${vars.name} to repeat a value"
        if values > MOST_VALUES:
            return f"holds over {MOST_VALUES:,} keys and values. Is it a data file? Those go in data.path"
    return ""


def interpolates_too_deeply(text: str) -> bool:
    return any(part.count("${") > DEEPEST for part in text.split("}"))


def is_too_deep(content: str | bytes) -> bool:
    """Return whether YAML is nested too deeply to load, which would take the parser minutes."""
    return any(depth > DEEPEST for _, depth in _events(content))


def _events(content: str | bytes) -> Iterator[tuple[yaml.Event, int]]:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        yield event, depth


def checked_about(about: Any, origin: str) -> dict[str, str]:
    if not isinstance(about, dict) or not all(name in ABOUT and isinstance(text, str) for name, text in about.items()):
        raise InputError(f"about ({origin}) can hold {' and '.join(ABOUT)}, each as text.")
    return about


def _decoded(content: bytes) -> str:
    # Windows PowerShell's > writes UTF-16.
    return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")


class Fetched(NamedTuple):
    # Where the redirects ended, which is what the recipe's relative names refer to.
    url: str
    content: bytes


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def without_secrets(url: str) -> str:
    """Strip a URL's credentials, query and fragment, which can hold an access token."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0])


def name_in(url: str) -> str:
    """Extract the recipe's name from its URL, sanitized for use as a folder name."""
    return re.sub(r"[^\w-]+", "_", PurePosixPath(unquote(urlsplit(url).path)).stem).strip("_-")[:60] or "recipe"


def linked_from(url: str, name: str) -> str | None:
    """Resolve `name` as a URL relative to `url`. Return None if the result is on another server."""
    try:
        linked = urljoin(url, name)
        return linked if urlsplit(linked)[:2] == urlsplit(url)[:2] else None
    except ValueError:
        return None


def fetch(url: str) -> Fetched:
    from http.client import HTTPException
    from ssl import SSLCertVerificationError
    from urllib.request import HTTPSHandler, OpenerDirector, ProxyHandler

    # urllib's usual opener also reads file: and ftp:, and hides redirects.
    opener = OpenerDirector()
    opener.add_handler(ProxyHandler())
    opener.add_handler(HTTPSHandler())
    asked, deadline = without_secrets(url), time.monotonic() + _SECONDS
    try:
        for hop in range(_MOST_REDIRECTS + 1):
            if urlsplit(url).scheme != "https" or "@" in urlsplit(url).netloc:
                which = f"{asked} redirects to {without_secrets(url)}, which" if hop else asked
                raise InputError(
                    f"The recipe {which} is not an https address without a password. "
                    "Give one, or download the file and give its path."
                )
            with opener.open(url, timeout=_SECONDS) as response:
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


def _content(response: Any, asked: str, deadline: float) -> bytes:
    """Read an HTTP response's body. Raise if it is truncated or is a web page."""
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
