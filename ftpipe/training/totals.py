"""A finished training's totals, and the line that reports them."""

from typing import Any

from ftpipe.pipeline.reporting import Reporter, count
from ftpipe.training.checkpoints import TrainingState
from ftpipe.training.loss_scale import overflow_advice
from ftpipe.training.settings import TrainSettings

_HEAVY_SKIPPING = 0.1


def totals_of(state: TrainingState) -> dict[str, Any]:
    summed = ["tokens", "shared_tokens"]
    totals = {name: sum(line[name] for line in state.history) for name in summed}
    if state.loss_scale:
        totals["skipped_steps"] = sum(line.get("skipped", 0) for line in state.history)
    loss = next(line["loss"] for line in reversed(state.history) if line["loss"] is not None)
    reward = {name: state.history[-1][name] for name in state.history[-1].keys() & {"reward"}}
    return {"steps": state.step, **totals, "loss": loss, **reward}


def summarize(totals: dict[str, Any], settings: TrainSettings, reporter: Reporter) -> str:
    steps, tokens = totals["steps"], totals["tokens"]
    summary = f"{count(steps, 'step')}, {count(tokens, 'token')}"
    if totals["shared_tokens"]:
        summary += f", {totals['shared_tokens'] / tokens:.0%} of them saved by sharing prefixes"
    if steps < totals["planned_steps"]:
        summary += f"; stopped early, of {totals['planned_steps']:,}"
    if settings.result == "best":
        summary += f"; step {totals['exported_step']:,} was the best"
    if skipped := totals.get("skipped_steps"):
        summary += f"; {count(skipped, 'step')} skipped for fp16 overflow"
        if skipped > _HEAVY_SKIPPING * steps:
            reporter.warn(
                f"{skipped} of {count(steps, 'step')} overflowed, so their rows taught nothing. "
                + overflow_advice(settings)
            )
    return summary
