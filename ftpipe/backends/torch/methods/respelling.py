"""Rewriting a saved adapter whose tensors peft would not find under the names that it gave them."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ftpipe.models.adapter_names import loadable_names


def respell_for_peft(model: Any, path: Path) -> None:
    with safe_open(path, "pt") as file:
        names, metadata = loadable_names(model, file.keys()), file.metadata()
    if any(new not in (old, None) for old, new in names.items()):
        save_file({names[name] or name: each.clone() for name, each in load_file(path).items()}, path, metadata)
