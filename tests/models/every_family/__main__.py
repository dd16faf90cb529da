"""Train, check and merge a tiny model of every causal language model that transformers defines: `make families`."""

import argparse
import gc
import json
import os
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from io import StringIO
from pathlib import Path

from ftpipe.models.library_setup import quiet_libraries
from ftpipe.pipeline.errors import first_line

_SECONDS, _BYTES = 180, 6 << 30
# An encoder's config makes it causal with one of these.
_SWITCHES = ("is_decoder", "causal")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.models.every_family", description=__doc__)
    parser.add_argument("families", nargs="*", help="model types; with none, all run and docs/models.md is updated")
    parser.add_argument("--verbose", action="store_true", help="show each run's output and tracebacks")
    arguments = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    with quiet_libraries(verbose=False):
        return _sweep(parser, arguments.families, arguments.verbose)


def _sweep(parser, families, verbose):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known

    from tests.models.every_family.judging import REFUSED, WRONG
    from tests.models.every_family.shrinking import tiny_config
    from tests.models.every_family.table import write_table

    if unknown := [name for name in families if name not in known]:
        parser.error(f"transformers has no causal language model of the type {unknown[0]}")
    _warm_up()
    verdicts = {}

    def run(label, family, **settings):
        verdicts[label] = verdict = _in_a_fork(family, settings, verbose)
        experts = {None: "", True: "experts adapted", False: "experts NOT adapted"}[verdict.adapts_experts]
        details = "; ".join(filter(None, [experts, ", ".join(verdict.fast_paths), verdict.cause]))
        print(f"{label:<28} {verdict.result:<9} {details}", flush=True)
        return verdict

    for family in families or known:
        verdict = run(family, family)
        if verdict.result == REFUSED and "not causal" in verdict.cause:
            config = tiny_config(family)
            for switch in [each for each in _SWITCHES if getattr(config, each, None) is False]:
                run(f"{family}+{switch}", family, **{switch: True})
    counts = Counter(verdict.result for verdict in verdicts.values())
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
    if not families:
        write_table(verdicts)
    return int(WRONG in counts)


def _warm_up():
    """Run one model here, so that every fork finds what a run imports. That more than halves the time."""
    from tests.support import Pipeline, tiny_model

    with tempfile.TemporaryDirectory() as name, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        folder = Path(name)
        places = f"output={folder / 'run'}", f"cache={folder / 'cache'}"
        Pipeline(folder, tiny_model(folder / "model")).run("export.formats=[adapter,merged]", *places)
    gc.collect()
    gc.freeze()


def _in_a_fork(family, settings, verbose):
    """Judge a family in a process of its own, which a crash, a hang or a huge tensor ends without harm."""
    from tests.models.every_family.judging import WRONG, Verdict

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        if not (child := os.fork()):
            try:
                resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
                signal.alarm(_SECONDS)
                os.chdir(folder)
                for stream in () if verbose else (sys.stdout, sys.stderr):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
                (folder / "verdict.json").write_text(json.dumps(asdict(_verdict(family, settings, folder))))
            finally:
                sys.stdout.flush()
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if not (folder / "verdict.json").exists():
            return Verdict(WRONG, f"It took over {_SECONDS} s." if code == -signal.SIGALRM else f"It died ({code}).")
        return Verdict(**json.loads((folder / "verdict.json").read_text()))


def _verdict(family, settings, folder):
    from tests.models.every_family.judging import NOT_BUILT, WRONG, Verdict, judge
    from tests.models.every_family.shrinking import save_tiny

    failure = NOT_BUILT
    try:
        model = save_tiny(folder / "model", family, **settings)
        failure = WRONG
        return judge(model, folder)
    except Exception as error:
        traceback.print_exc()
        return Verdict(failure, f"{type(error).__name__}: {first_line(error)}")


if __name__ == "__main__":
    sys.exit(main())
