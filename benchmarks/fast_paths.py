"""What each fast path gains: one LoRA step of SmolLM2 on GSM8K with all of them, and without each in turn."""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.measuring import GSM8K
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.loader import ModelSpec
from ftpipe.reports.console import Display
from ftpipe.runs.context import Context
from ftpipe.stages.bound import bound
from ftpipe.stages.prepare import prepare
from ftpipe.stages.tokenize import tokenize
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import ExampleSet
from ftpipe.training.schedule import Batches
from ftpipe.training.step_plan import FAST_PATHS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=GSM8K)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        path = f"data.path={options.gsm8k / 'gsm8k_train.jsonl'}"
        config = compose(HydraApp(), [path, f"cache={cache}", "train.max_steps=1", "device=cpu"]).config
        context = Context(config, Display("error"))
        prepared = prepare(context.data)
        tokenized = tokenize(context.data, prepared, bound(context.data, prepared))
        backend = LoadedModel(ModelSpec.of_run(context, tokenized.prompt_format)).oom_retry.backend
        data = ExampleSet(tokenized.train, config.objective.build())
        examples = data.take(Batches(tokenized.train, config.train, config.seed).indices(1))

    # The others build on packing, so it cannot be left out alone.
    choices = {"all": FAST_PATHS, "packing alone": FAST_PATHS[:1], "none": ()}
    choices |= {f"all but {path}": tuple(other for other in FAST_PATHS if other != path) for path in FAST_PATHS[1:]}
    seconds: dict[str, list[float]] = {name: [] for name in choices}
    for name in ["all", *list(choices) * options.rounds]:
        backend.execution = replace(backend.execution, fast_paths=choices[name])
        started = time.perf_counter()
        backend.compute_gradients(plan_step(examples, data.objective, backend.execution), 0, lambda tokens: None)
        seconds[name].append(time.perf_counter() - started)
    # The very first step warmed the allocator up.
    typical = {name: median(times[-options.rounds :]) for name, times in seconds.items()}
    print("| Fast paths | Seconds a step | Against all |\n|---|---|---|")
    for name, value in typical.items():
        print(f"| {name} | {value:.1f} | {value / typical['all']:.2f}× |")


if __name__ == "__main__":
    main()
