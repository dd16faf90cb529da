"""Helpers that all importers share for translating dataset and image settings."""

import re
from typing import Any

from ftpipe.data.rows.message_formats import CONTENT_KEYS, ROLE_KEYS, ROLES
from ftpipe.importers.key_report import MISSING, Keys

# One item of data.path.
DatasetSource = dict[str, Any]
DETECTED = "It is detected in the rows."
OWN_TOKENS = "The tokenizer keeps its own, and the token that ends a turn becomes its EOS."
FIRST_ROWS = "The first so many rows are taken, and none is drawn at random or repeated."
ELSEWHERE = "Import from the folder that you train in, or fill in data.path yourself."
WHOLE_DATASETS = "data.path takes a whole Hub dataset, or local files. List the files there."
OWN_TEMPLATE = (
    "The model's own chat template is used, which may differ in its default system prompt. "
    "For a model without one, add model.chat_template=chatml or a Jinja file."
)
PROMPTS = (
    "A prompt over data.max_length is dropped. One that is plain text goes through the chat template, "
    "and is not left bare."
)
ALPACA = "The Alpaca prompt is used. A row's input follows its instruction, without a heading of its own."
NO_SOUND = "ftpipe trains on text and images, and not on audio or video."
PROJECTOR_IN_FULL = "The tower gets adapters, and the projector trains in full. method.vision=frozen trains neither."
_OF_SOUND = re.compile(r"audio|voxtral|whisper", re.IGNORECASE)
# These read an image through cross-attention, or through parts that ftpipe does not load.
_UNFIT = re.compile(r"mllama|llama.3.2.\d+b.vision|llama3_2_vision|moss.vl|gemma.?3n|omni", re.IGNORECASE)
_SEES = re.compile(r"vlm?\b|vision|llava|pixtral|idefics|paligemma|gemma-?[34]|qwen3\.[5-9]", re.IGNORECASE)


def set_path(keys: Keys, names: str, sources: list[DatasetSource], ours: str = "data.path") -> None:
    """Set data.path (or the setting `ours`) to the translated datasets, or report that the user must fill it in."""
    items = [each["path"] if len(each) == 1 else each for each in sources]
    if not items or any(each["path"] == MISSING for each in sources):
        cause = "a dataset could not be translated" if items else "the config names no data"
        keys.cannot(names, f"Fill in {ours}: {cause}.", {ours: MISSING})
    else:
        keys.translate(names, {ours: items[0] if len(items) == 1 and isinstance(items[0], str) else items})


def taken(keys: Keys, names: str) -> None:
    """Record in the import report that the config keys in `names` were folded into data.path."""
    if keys.has_any(names):
        keys.translate(names, {}, "Part of the data's path, below.")


def take(keys: Keys, names: dict[str, str]) -> dict[str, str]:
    """Rename a dataset's options using the mapping `names`, record them as translated, and return them."""
    taken(keys, " ".join(names))
    return {ours: str(keys.tree[key]) for key, ours in names.items() if key in keys}


def plain_source(item: Keys, names: dict[str, str]) -> DatasetSource:
    """Convert a dataset in the imported config to a data.path entry, renaming its options by `names`."""
    path = item.get("path", str)
    taken(item, "path")
    return {"path": item.path(path) if path else MISSING, **take(item, names)}


def hold_out(keys: Keys, key: str = "") -> None:
    """Translate the number of held-out rows (0 by default), unless the config names separate evaluation data."""
    key = key or keys.name("data.eval_rows")
    settings, size = keys.settings, keys.number(key)
    if "data.eval_path" in settings or "data.eval_split" in settings:
        keys.needless(key, "The evaluation data is named.")
    elif settings.get("data.streaming") and 0 < size < 1:
        keys.differs(key, "A stream has no length to take a share of.", {"data.eval_rows": 64})
    else:
        keys.translate(key, {"data.eval_rows": size})


def message_fields(keys: Keys, role_key: str, content_key: str) -> None:
    """Check that ftpipe auto-detects the role and content field names that the imported config specifies."""
    for key, field, known in ((role_key, "role", ROLE_KEYS), (content_key, "content", CONTENT_KEYS)):
        if key in keys and keys.tree[key] not in known:
            reason = f"ftpipe does not find a message's {field} under that name. Rename it to {field} in the data."
            keys.cannot(key, reason)
        keys.needless(key, DETECTED)


def role_names(keys: Keys, key: str, role: str) -> None:
    """Check that ftpipe recognizes the imported config's role aliases, such as `human` for the user."""
    if any(ROLES.get(name.lower()) != role for name in keys.names(key)):
        keys.cannot(key, "ftpipe does not know that role by this name. Rename it in the data, as docs/data.md lists.")
    keys.needless(key, DETECTED)


def check_vision_family(keys: Keys, blamed: str, names: str) -> None:
    """Report the model as unsupported if it belongs to an audio or vision family that ftpipe cannot train."""
    named = _model_names(keys, names)
    if _OF_SOUND.search(named):
        keys.cannot(blamed, NO_SOUND)
    elif family := _UNFIT.search(named):
        keys.cannot(blamed, f"ftpipe cannot give images to this family of models ({family[0]}).")


def note_possible_images(keys: Keys) -> None:
    """If the model's name suggests a vision model, add a note that only its language model will be trained."""
    if _SEES.search(_model_names(keys, keys.name("model.name"))):
        keys.differs("", "If the rows have images, only the language model trains. For the rest, see method.vision.")


def limit_pixels(keys: Keys, pixels: int, names: str, how: str) -> None:
    """Translate an image size limit. `how` describes the other trainer's resizing, for the import report."""
    key = keys.name("data.max_pixels")
    # Other processors scale an image up again, so a limit here would take away tokens that the trainer keeps.
    if "qwen" in _model_names(keys, names).lower():
        keys.differs(key, f"{how} Here the model's processor keeps it within that area.", {"data.max_pixels": pixels})
    else:
        keys.differs(key, f"{how} Here only the model's processor sizes it. data.max_pixels lowers its limit.")


def _model_names(keys: Keys, names: str) -> str:
    # An owner's or a parent folder's name says nothing about the model.
    return " ".join(str(keys.tree.get(key)).rstrip("/").rpartition("/")[2] for key in names.split())
