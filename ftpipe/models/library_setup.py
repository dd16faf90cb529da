"""Sets libraries up for one command: quiet logs, no kernels from the Hub, and fewer garbage collections."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}
_LOGGERS = ["transformers", "huggingface_hub", "datasets", "peft", "bitsandbytes", "accelerate", "torch", "DeepSpeed"]
# This module warns on import if a CUDA build has no Triton, which the banner already says.
_LOGGERS += ["torch.utils.flop_counter"]
# bitsandbytes fetches the first when it is imported, and RWKV the second when it is built. Neither has a switch, but
# both do without, and the `kernels` package looks for a kernel only in the folder that LOCAL_KERNELS gives for it.
_WITHOUT_A_SWITCH = ("kernels-community/quantization-bitsandbytes", "kernels-community/rwkv")
_NO_HUB_KERNELS = {
    "USE_HUB_KERNELS": "NO",
    "LOCAL_KERNELS": ":".join(f"{name}={os.devnull}" for name in _WITHOUT_A_SWITCH),
}


@contextmanager
def quiet_libraries(verbose: bool) -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with ExitStack() as restore:
        restore.enter_context(without_hub_kernels())
        if verbose:
            yield
            return
        restore.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # Libraries read the environment on import. Those that are imported already are set up through `logging`.
        for name in _QUIET_ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _QUIET_ENVIRONMENT[name]
            restore.callback(os.environ.pop, name, None)
        for logger in map(logging.getLogger, _LOGGERS):
            # Unlike a level, a filter survives the library setting its logger up.
            logger.addFilter(_is_error)
            restore.callback(logger.removeFilter, _is_error)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        bars = sys.modules.get("transformers.utils.logging")
        if bars and bars.is_progress_bar_enabled():
            restore.callback(bars.enable_progress_bar)
            bars.disable_progress_bar()
        yield


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Run the garbage collector less often, since it is slow once torch's millions of objects are imported."""
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], 100_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Stop libraries from downloading and running compiled kernels from the Hugging Face Hub."""
    # Such a kernel is native code that the user did not ask for.
    before = {name: os.environ[name] for name in _NO_HUB_KERNELS if name in os.environ}
    os.environ.update(_NO_HUB_KERNELS)
    try:
        yield
    finally:
        for name in _NO_HUB_KERNELS:
            os.environ.pop(name, None)
        os.environ.update(before)
