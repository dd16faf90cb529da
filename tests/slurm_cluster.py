"""A real Slurm of one machine, with its own key, ports and folders. It needs no service of the system's."""

import getpass
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PATH = f"{os.environ['PATH']}:/usr/sbin"
_CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
NodeName=localhost NodeHostname={host} NodeAddr={address} CPUs=16 RealMemory=200000
PartitionName=all Nodes=localhost Default=YES
"""


@contextmanager
def slurm_cluster():
    """Yield the variables with which Slurm's commands reach it. Its daemons listen on the host name's address only."""
    with ExitStack() as stack:
        # A socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = [each.getsockname()[1] for each in (first, second)]
        host, address = socket.gethostname().partition(".")[0], socket.gethostbyname(socket.gethostname())
        config = _CONFIG.format(folder=folder, ports=ports, host=host, address=address, user=getpass.getuser())
        (folder / "slurm.conf").write_text(config)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}
        environment, log = {**os.environ, **variables}, stack.enter_context((folder / "log").open("w"))

        def start(*command):
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        def until(is_so):
            deadline = time.monotonic() + 60
            while not is_so():
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        places = {"socket": "munge", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{name}={folder / file}" for name, file in places.items()))
        until((folder / "munge").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        until(lambda: ask("sinfo", "--noheader", "--format=%t") == "idle")
        try:
            yield variables
        finally:
            ask("scancel", "--partition=all")
            until(lambda: not ask("squeue", "--noheader"))
