"""The runs that a run came from, for run.json. It names no place on this machine."""

from pathlib import Path
from typing import Any

from ftpipe.models.experts import may_have_experts
from ftpipe.pipeline.settings import nested
from ftpipe.runs.context import Context
from ftpipe.runs.continuing import ContinuedRun
from ftpipe.runs.recipe import recipe_of_run
from ftpipe.runs.run import Run


def lineage_of(context: Context) -> list[dict[str, Any]]:
    """List the runs that this one continues or starts from, oldest first."""
    if origin := ContinuedRun.of(context.config):
        return _through(origin.run, "continued", origin.state.step, context)
    if run := Run.as_model(context.config.model.name):
        return _through(run, "chained", run.result_step, context)
    return []


def _through(run: Run, relation: str, steps: int | None, context: Context) -> list[dict[str, Any]]:
    name, revision = run.record["model"]["name"], run.record["model"]["revision"]
    recipe = recipe_of_run(run)
    if not may_have_experts(context.model.config):
        # It says nothing of a dense model, and would change the lineage that a released run recorded.
        recipe.pop("method.legacy_experts", None)
    own = {
        "relation": relation,
        "run": run.path.resolve().name,
        "train_key": run.record["train_key"],
        "method": run.value("method.name"),
        "objective": run.value("objective.name"),
        "steps": steps,
        "model": {"name": name if revision else Path(name).name, "revision": revision},
        "recipe": nested(recipe),
    }
    whole = run.record.get("training", {}).get("steps" if relation == "continued" else "exported_step")
    own |= {"is_kept_step": steps != whole, "data_fingerprint": run.record["data_fingerprint"]}
    return [*run.record.get("lineage", []), own]
