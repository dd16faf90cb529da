"""Every rank runs this, as a user's script would be run: each case in turn, through ftpipe.run."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import ftpipe
from ftpipe.backends import support
from ftpipe.distributed.remote_backend import RemoteBackend
from ftpipe.hardware.table import DEVICES
from ftpipe.pipeline.settings import settings_of
from ftpipe.runs.settings import Config

# Offloading is refused on a CPU, where it gains nothing. Its code runs there all the same.
settings_of(Config)["engine.offload"].rules.needs.pop("device.kind")
check_engine = support._check_engine
support._check_engine = lambda device, *rest: check_engine(DEVICES["cuda"], *rest)

steps_left = None


def counting_down(self, lr):
    global steps_left
    steps_left -= 1
    if steps_left == 0:
        signal.raise_signal(signal.SIGTERM)
    return self._call("apply_gradients", lr)


RemoteBackend.apply_gradients = counting_down
records = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    # As in conftest.py.
    gc.freeze()
    steps_left = case.get("stop_after", -1)
    try:
        records[name] = ftpipe.run(case["overrides"])
    except KeyboardInterrupt:
        records[name] = "stopped"
    if os.environ["RANK"] == "0":
        Path(sys.argv[2]).write_text(json.dumps(records))
