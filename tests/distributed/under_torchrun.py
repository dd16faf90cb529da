"""Every rank runs this, as a user's script would be run: each case in turn, through ftpipe.run."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed

import ftpipe
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.backends.torch.engines import checkpoint_io, ddp
from ftpipe.backends.torch.methods import osft
from ftpipe.distributed.driver import RemoteBackend
from ftpipe.pipeline.setting_declarations import settings_of
from ftpipe.runs.settings import Config

# Offloading is refused on a CPU, where it gains nothing. Its code runs there all the same.
settings_of(Config)["engine.offload"].rules.needs.pop()

steps_left = None


def counting_down(self, lr):
    global steps_left
    steps_left -= 1
    if steps_left == 0:
        signal.raise_signal(signal.SIGTERM)
    return self._call("apply_gradients", lr)


def noting(name):
    """Note the types that a collective carries, and whether a backward was running, while a step is computed."""
    collective = getattr(distributed, name)

    def noted(tensor, *args, **kwargs):
        if TorchBackend.is_computing and tensor.numel() > 100:
            seen.add(f"{name} {tensor.dtype}" + " in backward" * (torch._C._current_graph_task_id() >= 0))
        return collective(tensor, *args, **kwargs)

    setattr(distributed, name, lambda *args, **kwargs: noted(*args, *([] if args else [first(kwargs)]), **kwargs))


def first(options):
    return options.pop(next(name for name in options if name.startswith(("output", "tensor"))))


def computing(self, plan, *rest):
    assert not plan.rank_plans
    TorchBackend.is_computing = True
    try:
        compute_gradients(self, plan, *rest)
    finally:
        TorchBackend.is_computing = False


def arriving(self, bucket, gradient):
    if is_second and self._started and case.pop("runs_out_of_memory", False):
        raise MemoryError
    arrived(self, bucket, gradient)


is_second, seen = os.environ["RANK"] == "1", set()
RemoteBackend.apply_gradients = counting_down
compute_gradients, TorchBackend.compute_gradients, TorchBackend.is_computing = (
    TorchBackend.compute_gradients,
    computing,
    False,
)
arrived, ddp.GradientBuckets._arrived, ddp._BUCKET_BYTES = ddp.GradientBuckets._arrived, arriving, 1 << 14
for name in dir(distributed):
    if name.startswith(("all_reduce", "all_gather", "reduce_scatter")) and name.endswith(
        ("reduce", "tensor", "single")
    ):
        noting(name)
decompose = osft.decompose
osft.decompose = lambda weight: seen.add(f"SVD {weight.sum():.6f}") or decompose(weight)
checkpoint_io._BACKGROUND_FROM_BYTES = 0
# To the second rank of such a case, the first one's folders are not there.
is_writable, identity = checkpoint_io._is_writable, checkpoint_io._identity
checkpoint_io._is_writable = lambda path: not (is_second and case.get("has_own_disk")) and is_writable(path)
checkpoint_io._identity = lambda path: None if is_second and case.get("has_own_disk") else identity(path)
write = checkpoint_io._write
checkpoint_io._write = lambda folder, *rest: seen.add("wrote") or write(folder, *rest)
records = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    # As in conftest.py.
    gc.freeze()
    steps_left = case.get("stop_after", -1)
    try:
        records[name] = ftpipe.run(case["overrides"])
    except KeyboardInterrupt:
        records[name] = "stopped"
    Path(f"seen-{name}-{os.environ['RANK']}.json").write_text(json.dumps(sorted(seen)))
    seen.clear()
    if os.environ["RANK"] == "0":
        Path(sys.argv[2]).write_text(json.dumps(records))
if is_second:
    # As in a script whose first rank has raised an error. It must not be left waiting for ever.
    ftpipe.run([])
