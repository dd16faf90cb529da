"""torchrun, started by launched.py. It takes its ranks with it if ftpipe is killed."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from ftpipe.distributed.launcher import kill_all, process_tree
from ftpipe.distributed.rpc import EXITS, SHARED_SIGNALS
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.files import write_json


def main(folder: Path, arguments: list[str]) -> None:
    # A scheduler signals every process. On the main thread torchrun would answer by ending the ranks before they save.
    for number in SHARED_SIGNALS:
        signal.signal(number, lambda number, frame: None)
    threading.Thread(target=_torchrun, args=(folder, arguments), daemon=True).start()
    # The parent holds the other end, and never writes.
    os.read(sys.stdin.fileno(), 1)
    kill_all(process_tree(os.getpid())[1:])
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _torchrun(folder: Path, arguments: list[str]) -> None:
    try:
        from torch.distributed import run

        run.main([*arguments, "--module", "ftpipe.distributed.worker_main", str(folder)])
    except Exception as error:
        if failures := getattr(error, "failures", None):
            write_json(folder / EXITS, {rank: failure.exitcode for rank, failure in failures.items()})
        else:
            print(first_line(error), file=sys.stderr, flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
