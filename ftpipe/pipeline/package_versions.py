"""Which packages are installed, found without importing them."""

import platform
import re
from functools import cache
from importlib import metadata, util

from ftpipe.pipeline.errors import InputError

_PACKAGES = ("ftpipe", "torch", "transformers", "peft", "bitsandbytes", "mlx", "mlx-lm")
# The requirement on torch has no upper bound, so pip may install a later one.
NEWEST_TESTED_TORCH = "2.13"


@cache
def package_versions() -> dict[str, str | None]:
    return {"python": platform.python_version(), **{name: version_of(name) for name in _PACKAGES}}


def changes_since(earlier: dict[str, str | None]) -> str:
    """Name the packages whose installed version differs from the version recorded in `earlier`."""
    now = package_versions()
    return ", ".join(
        f"{name} {old} (now {now[name]})" for name, old in earlier.items() if old and now.get(name, old) != old
    )


def is_untested_torch(version: str | None) -> bool:
    """Return whether torch's major or minor version is above the newest tested one."""
    return release_of(version) > release_of(NEWEST_TESTED_TORCH)


def release_of(version: str | None) -> list[int]:
    """Return a version's major and minor number."""
    return [int(part) for part in re.findall(r"\d+", version or "")[:2]]


def require_package(module: str, needed_for: str, install: str | None = None) -> None:
    if util.find_spec(module) is None:
        raise InputError(
            f"{needed_for} needs the package {module}, which is missing. Run: pip install {install or module}"
        )


@cache
def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
