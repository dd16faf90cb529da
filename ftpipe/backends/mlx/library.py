"""mlx-lm's model code, without the rest of that package."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

# Importing mlx_lm itself imports torch, through transformers, and lowers the process's limit on open files.
# Its models/ folder does neither, so it is imported as a package of its own.
_PACKAGE = "ftpipe_mlx_lm_models"


def model_code(name: str) -> Any:
    """Import the module `mlx_lm.models.<name>`."""
    if _PACKAGE not in sys.modules:
        library = importlib.util.find_spec("mlx_lm")
        assert library and library.origin
        spec = importlib.util.spec_from_file_location(_PACKAGE, Path(library.origin).parent / "models" / "__init__.py")
        assert spec
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")
