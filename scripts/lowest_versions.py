"""Print the lowest version of Python and of each dependency that pyproject.toml allows, as `name==version` lines.

It runs before anything is installed, and so uses the standard library only.
"""

import operator
import re
from pathlib import Path

import tomllib

_PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
_COMPARISONS = {"<": operator.lt, ">=": operator.ge}


def lowest_versions() -> dict[str, str]:
    project = tomllib.loads(_PYPROJECT.read_text(encoding="utf-8"))["project"]
    python = _floor(project["requires-python"])
    lines = [line for line in project["dependencies"] if _applies(line, python)]
    return {"python": python, **{line.partition(">=")[0]: _floor(line) for line in lines}}


def _floor(requirement: str) -> str:
    if found := re.search(r">=([\d.]+)", requirement.partition(";")[0]):
        return found[1]
    raise SystemExit(f"{requirement} in {_PYPROJECT} has no floor. Give it one with >=.")


def _applies(requirement: str, python: str) -> bool:
    """Return whether a requirement applies to this Python version. Markers on the platform are ignored."""
    marker = re.search(r"python_version (<|>=) '([\d.]+)'", requirement)
    return not marker or bool(_COMPARISONS[marker[1]](_numbers(python), _numbers(marker[2])))


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


if __name__ == "__main__":
    for name, version in lowest_versions().items():
        print(f"{name}=={version}")
