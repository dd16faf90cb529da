"""Translating the data of a config for TRL, which chooses the format and the labels by the dataset's first row."""

import re
import tempfile
from pathlib import Path

from ftpipe.data.rows.records import Record, RowError, parse_row
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.data_paths import locate_training_data
from ftpipe.importers import datasets
from ftpipe.importers.datasets import DatasetSource, optional
from ftpipe.importers.hf_trainer import is_of_family
from ftpipe.importers.key_report import MISSING, OFF, Keys, Verdict
from ftpipe.models.hub import explain_hub_failures
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.console import Display

_DATA_KEYS = "datasets dataset_name"
_TEMPLATE_KEYS = "chat_template chat_template_path"
_LABEL_KEYS = "assistant_only_loss completion_only_loss"
_OF_MESSAGES = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_BESIDE_MESSAGES = {"tools": optional("tools"), "template_args": optional("chat_template_kwargs")}
_OWN_MARKS = re.compile(
    r"glm|nemotron|olmo.?3|gemma.?4|deepseek.v4|qwen3[._][5-9]|thinking|mi[sx]tral|phi|gpt.oss", re.IGNORECASE
)
# The keys of open-r1's GRPO script, which makes a conversation of each row.
OF_OPEN_R1 = "dataset_prompt_column system_prompt"


def translate_paths(keys: Keys) -> DatasetSource:
    """Translate where the rows are, and return the first dataset."""
    # TRL evaluates only if it is told when.
    evaluates = keys.tree.get("eval_strategy") not in (None, False, "no")
    first: DatasetSource = {"path": MISSING}
    if items := keys.items("datasets"):
        first, *_ = sources = [_source(item) for item in items]
        datasets.set_path(keys, "datasets", sources)
        keys.needless("dataset_name dataset_config dataset_train_split dataset_test_split", "datasets overrides it.")
    elif name := keys.get("dataset_name", str):
        keys.translate("dataset_name", {"data.path": keys.path(name)})
        keys.copy("data.subset")
        keys.copy("data.split")
        if evaluates:
            keys.copy("data.eval_split", "test")
        keys.needless("dataset_test_split", "No evaluation is asked for.")
        first = {key: keys.settings.get(f"data.{key}") for key in ("path", "subset", "split")}
    else:
        datasets.set_path(keys, "dataset_name", [])
    keys.switch(keys.first("dataset_streaming streaming"), {"data.streaming": True})
    keys.needless("dataset_streaming streaming", OFF)
    datasets.hold_out(keys, "test_split_size")
    return first


def _source(item: Keys) -> DatasetSource:
    source = datasets.plain_source(item, {"name": "subset", "split": "split"})
    if "columns" in item:
        item.cannot("columns", "Which columns are left decides TRL's format. Save the rows with only those.")
    ranges = "Take a part of the rows with a range, such as split: train[:10%]."
    item.close({Verdict.CANNOT: {"data_dir": datasets.WHOLE_DATASETS, "fraction": ranges}})
    return source


def first_row(source: DatasetSource) -> Record | str:
    """Return a dataset's first row, or else why it cannot be read. Of a Hub dataset, only the start is fetched."""
    if source["path"] in (None, MISSING):
        return "The config names none."
    item = {key: value for key, value in source.items() if value and key != "columns"}
    data = DataSettings(path=[{"split": "train"} | item], streaming=True)
    try:
        with tempfile.TemporaryDirectory() as folder, explain_hub_failures("data.path", source["path"]):
            [found] = locate_training_data(data, Store(Path(folder), Display("error")))
            return next((parse_row(payload) for _, payload in found.rows(0)), "It has no rows.")
    except (InputError, RowError, OSError, ValueError) as error:
        return str(error)


def has_plain_prompts(keys: Keys, blamed: str, source: DatasetSource) -> bool:
    row = first_row(source)
    if isinstance(row, str):
        _refuse_unread(keys, blamed, row)
    return not isinstance(row, str) and isinstance(row.get("prompt"), str)


def _refuse_unread(keys: Keys, blamed: str, cause: str) -> None:
    keys.cannot(blamed, f"TRL chooses the format by the data's first row, which cannot be read here. {cause}")


def translate_rows(keys: Keys, kind: str, row: Record | str) -> None:
    """Translate the columns, the template and the labels. `row` is the first row, or why it cannot be read."""
    objective = keys.settings.get("objective")
    writes_answers = objective == "grpo" or keys.settings.get("objective.on_policy")
    if objective == "grpo" and keys.has_any(OF_OPEN_R1):
        keys.translate(
            "dataset_prompt_column", {"data.columns": {"prompt": keys.get("dataset_prompt_column", str) or "prompt"}}
        )
        keys.copy("data.system", key="system_prompt")
    elif isinstance(row, dict):
        _by_first_row(keys, kind, row, writes_answers=bool(writes_answers))
    elif kind == "sft" and not keys.has_any("dataset_text_field completion_only_loss"):
        reason = (
            f"The rows are taken to hold messages, and a run refuses any others. The data cannot be read here: {row}"
        )
        keys.differs(_DATA_KEYS, reason)
        _supervised(keys, {"messages": []})
    else:
        _refuse_unread(keys, _DATA_KEYS, row)
    is_raw = "text" in keys.settings.get("data.columns", {})
    if not (is_raw or "model.chat_template" in keys.settings):
        _chat_template(keys)
    keys.needless(f"{_TEMPLATE_KEYS} {_LABEL_KEYS} {OF_OPEN_R1} dataset_text_field", "These rows do not use it.")
    if eos := keys.get("eos_token", str):
        keys.translate("eos_token", {"model.token_roles": {"eos_token": eos}})
    datasets.read_rows_as_they_are(keys)
    if writes_answers:
        _prompt_length(keys)
    else:
        _length(keys, is_raw=is_raw)


def _by_first_row(keys: Keys, kind: str, row: Record, *, writes_answers: bool) -> None:
    if row.keys() & {"image", "images"}:
        keys.cannot(_DATA_KEYS, "TRL labels rows with images by rules of its own, which ftpipe does not repeat.")
    elif role := _other_role(row):
        reason = f"TRL shows the role {role} to the model under that name. Rename the roles to user and assistant."
        keys.cannot(_DATA_KEYS, reason)
    elif kind == "sft":
        _supervised(keys, row)
    elif kind in ("dpo", "kto") or (writes_answers and "prompt" in row):
        roles = {"dpo": {"chosen": "chosen", "rejected": "rejected"}, "kto": {"answer": "completion", "label": "label"}}
        columns = ({"prompt": "prompt"} if "prompt" in row else {}) | roles.get(kind, {})
        is_plain = all(isinstance(row.get(name), str) for role, name in columns.items() if role != "label")
        if missing := [name for name in columns.values() if name not in row] or ["prompt"] * (
            is_plain and "prompt" not in row
        ):
            keys.cannot(_DATA_KEYS, f"The data has no column {missing[0]}. Add it, or rename the one that holds it.")
        keys.translate("", _columns_and_format(columns, is_plain=is_plain, has_labels=not writes_answers))


def _other_role(row: Record) -> str | None:
    """Return a role of the row's messages that ftpipe would read as another, such as ShareGPT's human."""
    messages = (each for name in _OF_MESSAGES if isinstance(row.get(name), list) for each in row[name])
    roles = (str(each.get("role", each.get("from"))) for each in messages if isinstance(each, dict))
    return next((role for role in roles if role not in ("system", "user", "assistant", "tool")), None)


def _supervised(keys: Keys, row: Record) -> None:
    messages = next((name for name in ("messages", "conversations") if isinstance(row.get(name), list)), None)
    text = keys.get("dataset_text_field", str) or "text"
    if "input_ids" in row:
        keys.translate("", {"data.columns": {"input_ids": "input_ids"}})
    elif {"prompt", "completion"} <= row.keys():
        is_plain = isinstance(row["prompt"], str)
        settings = _columns_and_format({"prompt": "prompt", "answer": "completion"}, is_plain=is_plain)
        if keys.tree.get("completion_only_loss") is False:
            settings["data.train_on"] = "all"
        if is_plain and text in row:
            keys.cannot(_DATA_KEYS, f"TRL puts the EOS after the column {text}, and trains none. Remove that column.")
        if keys.on("assistant_only_loss") and (is_plain or "data.train_on" in settings):
            keys.cannot(
                "assistant_only_loss", "It is translated for a column of messages. Remove it, or give the rows one."
            )
        keys.translate(_LABEL_KEYS, settings)
    elif messages:
        _messages(keys, messages)
    elif text in row and not keys.on("assistant_only_loss"):
        keys.translate("dataset_text_field", {"data.columns": {"text": text}})
    else:
        wanted = "messages" if keys.on("assistant_only_loss") else f"messages, {text}, or prompt and completion"
        keys.cannot(_DATA_KEYS, f"With this config TRL reads {wanted}, and the data has {', '.join(row)}.")


def _messages(keys: Keys, column: str) -> None:
    labels = {"data.labelling": "marked"} if keys.on("assistant_only_loss") else {"data.train_on": "all"}
    keys.translate(_LABEL_KEYS, _columns_and_format({"messages": column}) | labels)
    if keys.on("assistant_only_loss") and not keys.has_any(_TEMPLATE_KEYS) and is_of_family(keys, _OWN_MARKS):
        reason = (
            "For this family TRL trains with a template of its own, which labels other tokens at an answer's edges. "
            "Name the family's *_training.jinja, from TRL's folder chat_templates, in chat_template_path."
        )
        keys.cannot("assistant_only_loss", reason)


def _columns_and_format(
    columns: dict[str, str], *, is_plain: bool = False, has_labels: bool = True
) -> dict[str, object]:
    settings: dict[str, object] = {
        "data.columns": columns if is_plain or not has_labels else columns | _BESIDE_MESSAGES
    }
    settings |= {"model.chat_template": "plain"} if is_plain else {}
    return settings | ({"data.labelling": "turns"} if has_labels else {})


def _chat_template(keys: Keys) -> None:
    file = keys.get("chat_template_path", str)
    if file and file.endswith((".jinja", ".j2")):
        keys.translate("chat_template_path", {"model.chat_template": keys.path(file)})
    elif file:
        keys.cannot("chat_template_path", "Save that tokenizer's template in a .jinja file, and name the file here.")
    else:
        keys.copy("model.chat_template", key="chat_template")


def _prompt_length(keys: Keys) -> None:
    if limit := keys.number(key := keys.first("max_prompt_length max_length")):
        reason = "A longer prompt stops the run. TRL would keep its end."
        keys.translate(key, {"data.max_length": limit, "data.overflow": "stop"}, reason)


def _length(keys: Keys, *, is_raw: bool) -> None:
    limit = keys.first(keys.all_names("data.max_length"))
    if limit in keys or limit not in keys.tree:
        keys.copy("data.max_length", 1024, limit)
        keys.translate("", {"data.overflow": "truncate"})
    elif is_raw:
        keys.cannot("", f"{limit} is null, and raw text needs a limit here. Give the longest document's length.")
    else:
        keys.translate("", {"data.overflow": "stop"}, "No row is cut, up to the model's own limit.")
    if keys.tree.get("truncation_mode") == "keep_start":
        keys.needless("truncation_mode", "A long row keeps its start.")
