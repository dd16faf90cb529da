"""Each of two ranks runs this. It samples under the engines that shard weights, and counts what they gather."""

import json
import os
import sys
from pathlib import Path

from torch import distributed

from ftpipe.backends.torch.process_group import ProcessGroup
from tests.backends.loaded import load, sequences
from tests.generating import prompts
from tests.planning import completions, sft_plan

gathered = []


def counting(collective):
    def counted(*args, **kwargs):
        output = args[0] if args else next(value for name, value in kwargs.items() if name.startswith("output"))
        gathered.append(output.numel())
        return collective(*args, **kwargs)

    return counted


def sample(backend, free_bytes):
    backend._hardware.free_bytes = lambda: free_bytes
    gathered.clear()
    # The ranks have different numbers of prompts.
    answers = completions(backend, [each[60:] for each in prompts()[:3]], 6, range(3), temperature=1.0)
    held = sum(getattr(each, "_local_tensor", each).numel() for each in backend.model.parameters())
    return {"answers": answers, "gathered": sum(gathered), "held": held}


for name in {"all_gather_into_tensor", "all_gather_single"} & {*dir(distributed)}:
    setattr(distributed, name, counting(getattr(distributed, name)))
model, folder = map(Path, sys.argv[1:])
ranks, found = ProcessGroup(), {}
ranks.join(folder / "meeting")
for engine in ("fsdp", "zero3"):
    backend = load(model, {"name": "full"}, engine=engine, ranks=ranks)
    backend.check_generation(100)
    # Too little for the weights, and enough for the KV cache.
    little, ample = 1 << 20, 1 << 34
    own = found[engine] = {"one is short": sample(backend, little if ranks.rank else ample)}
    own["both have room"] = sample(backend, ample)
    own["one is short again"] = sample(backend, ample if ranks.rank else little)
    rows = sequences()[:1]
    backend.compute_gradients(sft_plan(rows, backend.execution), 0, lambda tokens: None)
    backend.apply_gradients(1e-2)
    own["after a step"] = sample(backend, ample)
    backend.engine.close()
(folder / f"{ranks.rank}.json").write_text(json.dumps(found))
distributed.destroy_process_group()
# Gloo's threads can abort a process while Python tears itself down.
os._exit(0)
