"""From a recipe's bytes to its tree, and what it says about itself."""

import re
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftpipe.config.recipe_urls import MAX_BYTES
from ftpipe.pipeline.errors import InputError, first_line

_DEEPEST = 30
ABOUT = {"purpose": "What the recipe trains, in a line.", "memory": "The memory that it needs, such as 12 GB."}


@dataclass(frozen=True)
class About:
    purpose: str = ""
    memory: str = ""


def parse_recipe(content: bytes, place: object) -> dict[Any, Any]:
    if len(content) > MAX_BYTES:
        raise InputError(f"The recipe {place} is over 1 MB. Is it a data file? Those go in data.path.")
    try:
        text = _decoded(content)
        _check_structure(text, place)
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
    return tree


def _check_structure(text: str, place: object) -> None:
    depth = 0
    for event in yaml.parse(text):
        # Nested aliases can expand to gigabytes, and deep nesting takes the parser minutes.
        if isinstance(event, yaml.AliasEvent):
            raise InputError(f"The recipe {place} uses a YAML alias (*name). Use ${{vars.name}} to repeat a value.")
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST:
            raise InputError(f"The recipe {place} is nested over {_DEEPEST} levels deep. Check its brackets.")


def checked_about(about: Any, origin: str) -> About:
    if not isinstance(about, dict) or not all(name in ABOUT and isinstance(text, str) for name, text in about.items()):
        raise InputError(f"about ({origin}) can hold {' and '.join(ABOUT)}, each as text.")
    return About(**about)


def about_in(content: bytes, place: object) -> About:
    """Read a recipe's description. Without a stated purpose, an opening comment's first sentence is used."""
    about = checked_about(parse_recipe(content, place).get("about", {}), f"in recipe {place}")
    comment = re.match(
        r"(?:# *yaml-language-server:.*\n)?# *(?!yaml-language-server:)(.+?)(?:\. |$)", _decoded(content), re.M
    )
    return About(about.purpose or (comment[1].rstrip(".:\r") if comment else ""), about.memory)


def _decoded(content: bytes) -> str:
    # Windows PowerShell's > writes UTF-16.
    return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
