"""Why vLLM would refuse an adapter, by the rules in its `lora/peft_helper.py` and `lora/utils.py`."""

import shlex
from pathlib import Path
from typing import Any

from ftpipe.exporters.settings import PATHS
from ftpipe.pipeline.files import read_json

# The most that its --max-lora-rank can be.
_HIGHEST_RANK = 512


def vllm_obstacles(adapter: Path) -> list[str]:
    """List what this adapter has that no option of vLLM's makes it load."""
    config = read_json(adapter / "adapter_config.json") or {}
    obstacles = {
        "trained token rows": config.get("trainable_token_indices"),
        "DoRA": config.get("use_dora"),
        "modules_to_save": config.get("modules_to_save"),
        f"a rank above {_HIGHEST_RANK}": config.get("r", 0) > _HIGHEST_RANK,
    }
    return [name for name, is_present in obstacles.items() if is_present]


def vllm_advice(exports: dict[str, Any], formats: list[str], folder: Path, export_command: str) -> str | None:
    """Say what to serve in place of an adapter that vLLM refuses. `exports` is run.json's."""
    obstacles = exports.get("adapter", {}).get("vllm_obstacles")
    if not obstacles or "adapter" not in formats:
        return None
    refusal = f"vLLM cannot load this adapter, which has {' and '.join(obstacles)}."
    if exports.get("merged", {}).get("path"):
        return f"{refusal} Serve {folder / PATHS['merged']} there."
    # The other formats stay, since the run may have settings that are refused without them.
    override = shlex.quote(f"export.formats=[{','.join([*formats, 'merged'])}]")
    return f"{refusal} Serve the merged model there. To write it:\n  {export_command} {override}"
