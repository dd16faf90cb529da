"""How far each GGUF quantization lies from the trained model, by the export's own check. It needs llama.cpp."""

import argparse
import json
import tempfile
from pathlib import Path

import ftpipe
from benchmarks.comparing import save
from ftpipe.cli.main import main as command
from ftpipe.exporters.gguf.export import KL_LIMITS

_RUN = ["+recipe=quickstart", "data.split=null", "train.max_steps=30", "train.lr=5e-4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=_RUN, help="the run to train and export")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        places = [f"cache={scratch}/cache", "log_level=warning"]
        run = Path(ftpipe.run([*parser.parse_args().overrides, *places, f"output={scratch}/run"])["path"])
        print(
            "| Quantization | MB | KL from the tuned model | From the base | Added limit | Check |\n" + "|---" * 6 + "|"
        )
        for name, limit in KL_LIMITS.items():
            command(["export", str(run), "export.formats=[gguf]", f"export.quantization={name}", *places])
            export = results[name] = json.loads((run / "run.json").read_text())["exports"]["gguf"]
            check = export["check"]
            distances = (f"{check[each]:.2g}" if check[each] is not None else "–" for each in ("kl", "kl_to_base"))
            cells = f"`{name}`", f"{export['bytes'] / 1e6:,.0f}", *distances, f"{limit:g}", check["status"]
            print(f"| {' | '.join(cells)} |", flush=True)
    save("quantization", results)


if __name__ == "__main__":
    main()
