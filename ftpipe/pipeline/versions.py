import platform
from functools import cache
from importlib import metadata

_PACKAGES = ("ftpipe", "torch", "transformers", "peft", "bitsandbytes", "mlx", "mlx-lm")


@cache
def package_versions() -> dict[str, str | None]:
    return {"python": platform.python_version(), **{name: version_of(name) for name in _PACKAGES}}


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
