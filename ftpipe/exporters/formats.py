"""For each format: what shapes it, and how it is written and checked."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftpipe.exporters.adapter import write_adapter
from ftpipe.exporters.checking import PRECISION_LIMITS, Check, Logits, attempted, compared
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.merged import write_merged
from ftpipe.exporters.reloading import adapter_logits, merged_logits, missing_for_adapter_check
from ftpipe.pipeline.reporting import Reporter


def spec_of_format(name: str, trained: ExportInputs) -> dict[str, Any]:
    if name == "adapter":
        # An adapter names its base.
        return {"the model's place": trained.base.place, "what its check lacks": missing_for_adapter_check()}
    if name == "merged" and trained.settings.precision:
        return {"export.precision": trained.settings.precision}
    if name == "gguf":
        from ftpipe.exporters.gguf.export import gguf_spec

        return gguf_spec(trained.settings)
    if name == "ollama":
        prompts = {"data.system": trained.system, "data.template_date": trained.template_date, "chat": trained.is_chat}
        # Its check loads the GGUF file.
        return {**spec_of_format("gguf", trained), **prompts, "Ollama's presence": bool(shutil.which("ollama"))}
    return {}


def write_format(name: str, trained: ExportInputs, path: Path, reporter: Reporter) -> None:
    if name == "adapter":
        write_adapter(trained, path)
    elif name == "merged":
        write_merged(trained, path, reporter, trained.settings.precision)
    elif name == "gguf":
        from ftpipe.exporters.gguf.export import write_gguf

        write_gguf(trained, path, reporter)
    else:
        from ftpipe.exporters.ollama.export import write_modelfile

        write_modelfile(trained, path)


def check_format(
    name: str, trained: ExportInputs, path: Path, tuned: Logits, base: Logits, gguf: Path, reporter: Reporter
) -> Check:
    """`gguf` is the file that a Modelfile refers to."""

    of_run = PRECISION_LIMITS[trained.precision]

    def by_logits(reload: Callable[[], Logits], limit: float) -> Check:
        return attempted(lambda: compared(reload(), tuned, base, limit), limit)

    if name == "adapter":
        return by_logits(lambda: adapter_logits(trained, path, reporter), of_run)
    if name == "merged":
        # A finer format does not take the run's rounding out of the logits that it is compared with.
        of_format = PRECISION_LIMITS[trained.settings.precision or trained.precision]
        return by_logits(lambda: merged_logits(trained, path, reporter), max(of_run, of_format))
    if name == "gguf":
        from ftpipe.exporters.gguf.export import KL_LIMITS, gguf_logits

        return by_logits(lambda: gguf_logits(trained, path), of_run + KL_LIMITS[trained.settings.quantization])
    from ftpipe.exporters.ollama.export import check_modelfile

    return attempted(lambda: {"reason": check_modelfile(trained, path, gguf)})
