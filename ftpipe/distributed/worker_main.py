"""The entry point that torchrun starts for each rank. Rank 0 receives the driver's calls over a Unix socket."""

import os
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from ftpipe.distributed.rpc import NODE, SOCKET, Call, ExitStatus
from ftpipe.models.library_setup import fewer_collections, quiet_libraries
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import first_line


def main(folder: Path) -> None:
    try:
        from ftpipe.distributed.worker import Worker

        worker = Worker(folder)
    except Exception as error:
        message = f"Rank {os.environ['RANK']} could not start: {first_line(error)} log_level=debug shows more."
        ExitStatus(1, message).write(folder)
        raise
    if worker.ranks.rank:
        worker.follow()
        return
    with socket.socket(socket.AF_UNIX) as own:
        own.connect(str(folder / SOCKET))
        driver = Connection(own.detach())
    call = Call("")
    while call.method != "dismiss":
        call = driver.recv()
        driver.send(worker.lead(call, driver.send, driver.recv))


if __name__ == "__main__":
    node = Path(sys.argv[1])
    with quiet_libraries(verbose=(read_json(node / NODE) or {})["verbose"]), fewer_collections():
        main(node)
