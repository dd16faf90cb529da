"""Composing one checked config from presets, recipes and overrides."""

from pathlib import Path

# The shipped conf/ and recipes/ are inside the package in a wheel, and beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parent.parent
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
CONF = _ROOT / "conf"
RECIPES = _ROOT / "recipes"
