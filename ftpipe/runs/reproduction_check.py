"""Checks that a rerun of a config from `ftpipe share` matches the original run's data, model and result."""

from typing import Any

from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.dataset_splits import COMMIT
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.record import RunRecord

_LOSSES = {"eval_loss": "held-out loss", "eval_reward": "held-out reward", "train_loss": "last training loss"}


def expectations_of(record: RunRecord) -> dict[str, Any]:
    """Return the hashes and final result that a reproduction of this run must match (the `expect` settings)."""
    results = [(name, round(value, 4)) for name, value in _losses(record).items() if value is not None]
    expected = {
        "data": record.get("data_fingerprint"),
        "eval_data": record.get("eval_data_fingerprint"),
        # A revision already pins a Hub model. Trained weights differ in rounding from machine to machine.
        "model": None if record["model"]["revision"] or record.get("lineage") else record["model"]["digest"],
        "tokens": record.get("tokens_fingerprint"),
    }
    return {key: value for key, value in expected.items() if value} | dict(results[:1])


def default_band(name: str, result: float) -> float:
    # Another machine's rounding draws other samples, so a reward varies as it would with the seed.
    return round(max(0.1 * abs(result), 0.1) if name == "eval_reward" else max(0.02 * result, 0.01), 4)


def check_inputs(context: Context, folder: RunWriter) -> None:
    """Record the run's inputs, and compare its data and model with those of the run being reproduced."""
    expect, sources = context.config.expect, context.data.sources + context.data.eval_sources
    folder.update(
        eval_data_fingerprint=context.data.eval_fingerprints,
        data_commits={source.name: _commit_of(source) for source in sources},
        max_length=context.max_length,
        reproduction=None,
    )
    for name, found in {"data": context.data.sources, "eval_data": context.data.eval_sources}.items():
        if (wanted := getattr(expect, name)) is not None:
            others = ", ".join(source.name for source in found if source.fingerprint not in wanted)
            problem = (
                f"The {'' if name == 'data' else 'evaluation '}data differs from the shared run's: "
                f"{others or 'the list of sources'} has other content, "
                "or is read with other columns, weights or ranges."
            )
            _note(context, folder, name, [source.fingerprint for source in found] == wanted, problem)
    if expect.model is not None:
        problem = f"The model differs from the shared run's: {context.model.name} has other weights."
        _note(context, folder, "model", context.model.weights_digest == expect.model, problem)


def check_tokens(context: Context, folder: RunWriter, found: str) -> None:
    """Compare the hash of the tokenized data with that of the run being reproduced."""
    if wanted := context.config.expect.tokens:
        cause = (
            "as the inputs do"
            if "differs" in (folder.record["reproduction"] or {}).values()
            else "so the tokenizer, the chat template, a setting or a library's version is not the same. "
            "ftpipe inspect shows them"
        )
        _note(context, folder, "tokens", found == wanted, f"The tokens differ from the shared run's, {cause}.")


def check_result(context: Context, folder: RunWriter) -> None:
    """Compare the final loss or reward with that of the run being reproduced."""
    expect = context.config.expect
    for name, found in _losses(folder.record).items():
        if (wanted := getattr(expect, name)) is None:
            continue
        band = default_band(name, wanted) if expect.band is None else expect.band
        is_within = found is not None and abs(found - wanted) <= band
        stated = f"the shared run's band of {wanted:.4f} ± {band:g}"
        result = f"No rows are held out, so there is no {name.partition('_')[2]} to compare with {stated}."
        if found is not None:
            result = f"The {_LOSSES[name]} {found:.4f} is {'within' if is_within else 'outside'} {stated}."
        _note(context, folder, name, is_within, result)
        if is_within:
            context.reporter.info(f"  {result}")


def verdict(record: RunRecord) -> str | None:
    """Say in one line how well the run reproduced the original, or return None if nothing was compared."""
    words = {"eval_data": "evaluation data", **dict.fromkeys(_LOSSES, "result")}
    compared = record.get("reproduction") or {}
    same, other = (
        ", ".join(dict.fromkeys(words.get(name, name) for name, outcome in compared.items() if outcome == wanted))
        for wanted in ("matches", "differs")
    )
    if other:
        as_expected = f" As expected: {same}." if same else ""
        return f"This does not reproduce the shared run. Different: {other}.{as_expected}"
    if compared.keys() & _LOSSES.keys():
        return f"This reproduces the shared run. As expected: {same}."
    return f"As in the shared run: {same}. No result was compared." if same else None


def _losses(record: RunRecord) -> dict[str, Any]:
    reward = (record.get("eval_rewards") or {}).get("after", {}).get("reward")
    # The loss of a run that learns from rewards says nothing.
    last = None if "reward" in record["training"] else record["training"]["loss"]
    return {"eval_loss": record["eval_loss"]["after"], "eval_reward": reward, "train_loss": last}


def _commit_of(source: Source) -> str | None:
    found = COMMIT.search(source.files[0])
    # A local path may lead into the Hub's cache too.
    is_hub = found and (source.files[0].startswith("hf://") or source.name.replace("/", "--") in found[0])
    return found[1] if found and is_hub else None


def _note(context: Context, folder: RunWriter, name: str, matches: bool, problem: str) -> None:
    folder.update(reproduction={**(folder.record["reproduction"] or {}), name: "matches" if matches else "differs"})
    if not matches:
        context.reporter.warn(problem)
