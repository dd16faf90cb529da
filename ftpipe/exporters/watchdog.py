"""Kills a process and its children once this script's standard input closes.

ftpipe holds the other end of that pipe, so a server ends with it even if ftpipe is killed outright.
"""

import sys
from contextlib import suppress

import psutil


def kill_tree(process: psutil.Process) -> None:
    # Ollama, vLLM and transformers each run the model in a child process.
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        # Looked up now, so that psutil can tell it from a later process with the same id.
        watched = psutil.Process(int(sys.argv[1]))
        sys.stdin.read()
        kill_tree(watched)
