"""Translating an Axolotl config's datasets, with the prompt formats and the labels that their types stand for."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from ftpipe.data.rows.message_formats import REASONING_KEYS
from ftpipe.data.sources.file_formats import format_of
from ftpipe.data.tokenizer import INPUT_HEADING, PLAIN
from ftpipe.importers import datasets, trl_data, wordings
from ftpipe.importers.datasets import DETECTED, DatasetSource, filled_in, optional
from ftpipe.importers.key_report import MISSING, Keys, Verdict, VerdictRules, brief

_DATASET: VerdictRules = {
    Verdict.NEEDLESS: {
        "ds_type trust_remote_code preprocess_shards": "The files' format is detected, and no code runs.",
        "field_system field_tools": "Axolotl reads the columns system and tools, whatever this says.",
        "template_thinking_key": "Reasoning is passed to the chat template in the way that it reads.",
    },
    Verdict.CANNOT: {
        "drop_system_message": "ftpipe keeps a row's system message. Remove it from the data.",
        "split_thinking": "Move each thought into the message's reasoning_content, and remove this key.",
        "shards shards_idx skip": "Take a part of the rows with a range, such as split: train[:10%].",
    },
}
_WITH_INPUT = "Below is an instruction that describes a task, paired with an input that provides further context."
_WITHOUT_INPUT = "Below is an instruction that describes a task."
_REQUEST = " Write a response that appropriately completes the request."
# The other styles of `type: alpaca`: the system prompt, and the question with and without an input.
_ALPACA_STYLES = {
    "alpaca:chat": ("SYSTEM: {}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "alpaca:phi": (
        "<|system|>\n{}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
_WORDINGS = {"chatml": wordings.CHATML, "llama3": replace(wordings.LLAMA_3, trims=True)}
# The bundled template opens with BOS, which `appended` adds by itself.
_PLAIN_WITHOUT_BOS = PLAIN + "{# without BOS #}"
_TEMPLATES = "utils/chat_templates/templates"
_TEMPLATE_KEYS = "chat_template chat_template_jinja"


@dataclass(frozen=True)
class _Reading:
    """How Axolotl turns a dataset's rows into tokens. A recipe has one way for all its datasets."""

    labelling: str = ""
    # A value of model.chat_template, or None for the tokenizer's own.
    template: str | None = None
    system: str | None = None
    is_raw: bool = False


def translate_data(keys: Keys) -> None:
    if "pretraining_dataset" in keys:
        reason = (
            "It joins documents, or cuts them into overlapping windows. List it under datasets, as type: completion."
        )
        keys.cannot("pretraining_dataset", reason, {"data.path": MISSING})
    readings: set[_Reading] = set()
    for key, ours, split in (("datasets", "data.path", "train"), ("test_datasets", "data.eval_path", "test")):
        found = [_dataset(keys, item, split) for item in keys.items(key)]
        readings |= {reading for _, reading in found}
        if found or (key == "datasets" and ours not in keys.settings):
            datasets.set_path(keys, key, [source for source, _ in found], ours)
    if len(readings) > 1:
        keys.cannot(
            "datasets test_datasets", "They have different prompt formats, and a run has one. Convert the rows."
        )
    keys.switch("streaming", {"data.streaming": True})
    datasets.hold_out(keys)
    one_order = "train.shuffle alone decides the order of the rows."
    keys.switch("curriculum_sampling", {"train.shuffle": False}, one_order)
    keys.needless("shuffle_merged_datasets shuffle_before_merging_datasets", one_order)
    _tokens(keys)
    reading = min(readings, key=repr, default=_Reading())
    _format(keys, reading)
    _length(keys, reading)


def _dataset(keys: Keys, item: Keys, split: str) -> tuple[DatasetSource, _Reading]:
    source: DatasetSource = {"path": datasets.path_of(item)}
    datasets.taken(item, "path")
    source |= datasets.take(item, {"name": "subset", "split": "split", "revision": "revision"})
    if split != "train" and not (format_of(source["path"]) or item.located(source["path"]).is_file()):
        source.setdefault("split", split)
    is_preference = item.settings.get("objective") in ("dpo", "kto", "grpo")
    columns, reading = _for_preferences(keys, item, source) if is_preference else _supervised(keys, item)
    datasets.taken(item, "type")
    datasets.message_fields(item, "message_field_role", "message_field_content")
    mappings, roles = item.inner("message_property_mappings"), item.inner("roles")
    datasets.message_fields(mappings, "role", "content")
    for role in roles.tree:
        datasets.role_names(roles, role, role)
    if item.tree.get("field_thinking") in REASONING_KEYS:
        item.needless("field_thinking", DETECTED)
    _labels(item)
    item.needless(_TEMPLATE_KEYS, "This type of dataset does not use it.")
    mappings.close()
    roles.close()
    item.close(_DATASET)
    return source | ({"columns": columns} if columns else {}), reading


def _supervised(keys: Keys, item: Keys) -> tuple[dict[str, str], _Reading]:
    if isinstance(item.tree.get("type"), dict):
        return _instructions(item.inner("type"))
    kind = item.get("type", str)
    if kind is None:
        return {"input_ids": "input_ids"}, _Reading()
    if kind == "completion":
        return {"text": _column(item, "field", "text")}, _Reading("pieces", is_raw=True)
    if kind == "chat_template":
        columns = {"messages": _column(item, "field_messages", "messages")}
        columns |= {"system": optional("system"), "tools": optional("tools")}
        return columns, _Reading("content", _chat_template(keys, item))
    if kind in ("alpaca", "alpaca:instruct"):
        prompt = "{instruction}" + optional(INPUT_HEADING + "{input}")
        return {"prompt": prompt, "answer": "output"}, _Reading("pieces", "stanford_alpaca")
    if kind in _ALPACA_STYLES:
        system, with_input, without = _ALPACA_STYLES[kind]
        openings = [system.format(each + _REQUEST) for each in (_WITH_INPUT, _WITHOUT_INPUT)]
        prompt = optional(openings[0] + with_input, openings[1] + without)
        return {"prompt": prompt, "answer": "output"}, _Reading("pieces", "plain")
    return _unknown_type(item, kind, "field_instruction, field_output and format")


def _instructions(kind: Keys) -> tuple[dict[str, str], _Reading]:
    """Translate a type that is a mapping, whose formats are the whole prompt, with no chat template."""
    names = {name: _column(kind, f"field_{name}", name) for name in ("instruction", "input", "output", "system")}
    with_input = filled_in(kind, "format", "{instruction} {input} ", names)
    without = filled_in(kind, "no_input_format", "{instruction} ", names)
    # The format with an input is chosen by that input, and so has to name it.
    if with_input != without and f"{{{names['input']}}}" not in with_input:
        kind.cannot("format", "Axolotl uses it only for rows with an input. Give no_input_format the same text.")
    system_format = filled_in(kind, "system_format", "{system}", names)
    columns = {"prompt": without if with_input == without else optional(with_input, without), "answer": names["output"]}
    system = kind.get("system_prompt", str)
    datasets.taken(kind, "system_prompt")
    kind.close()
    default = system and system_format.replace(f"{{{names['system']}}}", system)
    return columns | {"system": optional(system_format)}, _Reading("pieces", "plain", default)


def _for_preferences(keys: Keys, item: Keys, source: DatasetSource) -> tuple[dict[str, str], _Reading]:
    objective, kind = item.settings["objective"], item.tree.get("type")
    if isinstance(kind, dict) and objective != "grpo":
        return _formatted_preferences(item.inner("type")), _Reading("appended", _PLAIN_WITHOUT_BOS)
    if objective == "dpo" and kind in ("chat_template.default", "chat_template.argilla_chat"):
        columns = {side: _column(item, f"field_{side}", side) for side in ("chosen", "rejected")}
        if kind == "chat_template.default":
            columns["prompt"] = _column(item, "field_messages", "messages")
        return columns, _Reading("appended", _chat_template(keys, item))
    if objective == "grpo" and "type" not in item:
        is_plain = trl_data.has_plain_prompts(item, "path", source)
        return {"prompt": "prompt"}, _Reading(template="plain" if is_plain else _chat_template(keys, item))
    return _unknown_type(item, kind, "field_prompt and prompt_format")


def _formatted_preferences(kind: Keys) -> dict[str, str]:
    is_rated = kind.settings["objective"] == "kto"
    roles = {"completion": "answer"} if is_rated else {"chosen": "chosen", "rejected": "rejected"}
    names = {name: _column(kind, f"field_{name}", name) for name in ("system", "prompt", *roles)}
    columns = {
        role: filled_in(kind, f"{name}_format", f"{{{name}}}", names)
        for name, role in {"prompt": "prompt", **roles}.items()
    }
    columns |= {"label": _column(kind, "field_label", "label")} if is_rated else {}
    kind.close()
    return columns


def _unknown_type(item: Keys, kind: object, fields: str) -> tuple[dict[str, str], _Reading]:
    advice = f"For a fixed wording, make type a mapping with {fields}."
    if str(kind).startswith("sharegpt"):
        advice = "Write type: chat_template, and field_messages: conversations."
    item.cannot("type", f"{brief(kind)} is code of Axolotl's or your own. {advice}")
    return {}, _Reading()


def _column(keys: Keys, key: str, default: str) -> str:
    datasets.taken(keys, key)
    return keys.get(key, str) or default


def _chat_template(keys: Keys, item: Keys) -> str | None:
    """Return the value of model.chat_template for a dataset, whose own template wins over the config's."""
    owner = item if item.has_any(_TEMPLATE_KEYS) else keys
    name, jinja = owner.get("chat_template", str), owner.get("chat_template_jinja", str)
    datasets.taken(item, _TEMPLATE_KEYS)
    # With a fallback, a tokenizer without a template stops the run, which then names model.chat_template.
    if (name or "").startswith("tokenizer_default") or not (name or jinja):
        return None
    if jinja and name in (None, "jinja"):
        return jinja if "{%" in jinja else keys.path(jinja)
    if name in _WORDINGS:
        return _WORDINGS[name].jinja()
    # Finding a top-level package does not import it.
    installed = (spec.submodule_search_locations or []) if (spec := find_spec("axolotl")) else []
    for folder in ("src/axolotl", *installed):
        if keys.has_file(file := Path(folder, _TEMPLATES, f"{name}.jinja").as_posix()):
            return keys.path(file)
    owner.cannot(
        "chat_template",
        f"Axolotl's own {brief(name)} template is not here. Save its {_TEMPLATES}/{brief(name)}.jinja, and name that "
        "in chat_template_jinja in place of this key. For the model's own, write chat_template: tokenizer_default.",
    )
    return MISSING


def _labels(keys: Keys) -> None:
    if keys.names("roles_to_train") not in ([], ["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]):
        keys.cannot("roles_to_train", "data.train_on is answers, last or all.")
    for key in ("train_on_eos", "train_on_eot"):
        if keys.tree.get(key) not in (None, "turn"):
            keys.cannot(key, "The token that ends a trained turn is trained, and no other turn's. Write turn.")
    keys.needless("roles_to_train train_on_eos train_on_eot", "Answers are trained through their last token.")


def _format(keys: Keys, reading: _Reading) -> None:
    is_chat, unused = reading.labelling == "content", "No dataset uses it."
    chosen = {"model.chat_template": reading.template, "data.labelling": reading.labelling}
    if settings := {key: value for key, value in chosen.items() if value}:
        is_own = reading.labelling == "pieces" or reading.template in ("plain", _PLAIN_WITHOUT_BOS)
        keys.translate("" if is_own else _TEMPLATE_KEYS, settings)
    if reading.system:
        keys.translate("", {"data.system": reading.system})
    if is_chat or keys.settings.get("objective") == "grpo":
        keys.copy("data.template_args")
    if is_chat and (ends := keys.texts("eot_tokens")):
        keys.translate("eot_tokens", {"data.turn_end_tokens": ends})
    if reading.labelling in ("content", "pieces") and not reading.is_raw:
        keys.switch("train_on_inputs", {"data.train_on": "all"})
    _labels(keys)
    keys.needless(f"{_TEMPLATE_KEYS} chat_template_kwargs eot_tokens train_on_inputs", unused)
    keys.needless("default_system_message", "Axolotl puts it into no row.")
    datasets.read_rows_as_they_are(keys)


def _length(keys: Keys, reading: _Reading) -> None:
    key, objective = "excess_length_strategy", keys.settings.get("objective", "sft")
    strategy = (keys.get(key, str) or "drop").lower()
    if objective == "grpo":
        keys.needless(f"sequence_len {key}", "Axolotl limits no prompt.")
        return
    keys.copy("data.max_length", 512)
    if reading.is_raw:
        keys.translate(key, {"data.overflow": "turns"}, "Raw text is split where it is too long.")
    elif strategy == "truncate" and objective != "sft":
        keys.cannot(key, "Axolotl cuts the answers' text in a way of its own. Write drop, or raise sequence_len.")
    else:
        keys.translate(key, {"data.overflow": "stop" if strategy == "raise" else strategy})


def _tokens(keys: Keys) -> None:
    special = keys.inner("special_tokens")
    if added := special.texts("additional_special_tokens"):
        special.translate("additional_special_tokens", {"model.special_tokens": added})
    if isinstance(keys.tree.get("tokens"), dict):
        keys.cannot("tokens", "It must be a list. Give roles such as eos_token under special_tokens.")
    elif ordinary := keys.texts("tokens"):
        keys.translate("tokens", {"model.added_tokens": ordinary})
    # A new padding token is in no row, but takes the id that the next new token would have.
    roles = ["bos_token", "eos_token", "unk_token", *(["pad_token"] if added or "tokens" in keys else [])]
    if named := {role: text for role in special.tree if role in roles and (text := special.get(role, str))}:
        special.translate(" ".join(named), {"model.token_roles": named})
    special.needless("pad_token", "Rows are never padded.")
    special.close()
