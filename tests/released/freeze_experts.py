"""Freeze runs of 6b36cf5 on mixtures of experts: `python -m tests.released.freeze_experts ITS_CHECKOUT`."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.families import family_model
from tests.released.project import HERE, ON_EXPERTS, losses_of, occupied
from tests.support import chat_rows, write_rows


def main(checkout):
    def released(*arguments):
        command, variables = [sys.executable, "-m", "ftpipe", *arguments], {**os.environ, "PYTHONPATH": checkout}
        return subprocess.check_output(command, env=variables, text=True)

    with occupied() as place:
        os.chdir(place)
        small = {"tie_word_embeddings": True, "dtype": "bfloat16", "num_hidden_layers": 1}
        # How bitsandbytes unpacks narrower layers depends on the CPU.
        family_model("qwen", "qwen3_moe", **small, hidden_size=64, head_dim=16)
        family_model("deepseek", "deepseek_v3", **small, first_k_dense_replace=0)
        write_rows("rows.jsonl", chat_rows(24))
        for name, line in ON_EXPERTS.items():
            released(*line.split(), f"output=runs/{name}")
            Path(f"{name}.yaml").write_text(released("share", f"runs/{name}"))
        with tarfile.open(HERE / "6b36cf5" / "experts.tar.xz", "w:xz") as archive:
            archive.add(place, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
        for name in ON_EXPERTS:
            released("continue", f"runs/{name}", "train.max_steps=5", f"output=continued/{name}")
        continued = {name: losses_of(f"continued/{name}") for name in ON_EXPERTS}
    (HERE / "6b36cf5" / "experts.json").write_text(json.dumps(continued, indent=1) + "\n")


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve()))
