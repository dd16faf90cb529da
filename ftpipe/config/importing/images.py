"""What the trainers' settings for images have in common."""

import re

from ftpipe.config.importing.ledger import Keys

NO_SOUND = "ftpipe trains on text and images, and not on audio or video."
PROJECTOR_IN_FULL = "The tower gets adapters, and the projector trains in full. method.vision=frozen trains neither."
_OF_SOUND = re.compile(r"audio|voxtral|whisper", re.IGNORECASE)
# These read an image through cross-attention, or through parts that ftpipe does not load.
_UNFIT = re.compile(r"mllama|llama.3.2.\d+b.vision|llama3_2_vision|moss.vl|gemma.?3n|omni", re.IGNORECASE)
_SEES = re.compile(r"vlm?\b|vision|llava|pixtral|idefics|paligemma|gemma-?[34]|qwen3\.[5-9]", re.IGNORECASE)


def check_family(keys: Keys, blamed: str, names: str) -> None:
    """Refuse a model whose inputs ftpipe cannot make. It is not opened, so the keys in `names` must tell."""
    told = _told(keys, names)
    if _OF_SOUND.search(told):
        keys.cannot(blamed, NO_SOUND)
    elif family := _UNFIT.search(told):
        keys.cannot(blamed, f"ftpipe cannot give images to this family of models ({family[0]}).")


def untold(keys: Keys, model: str) -> None:
    """Speak of images for a trainer whose config does not show whether the rows have any."""
    if _SEES.search(_told(keys, model)):
        keys.differs("", "If the rows have images, only the language model trains. For the rest, see method.vision.")


def limit(keys: Keys, key: str, pixels: int, names: str, how: str) -> None:
    """`how` says what the trainer does to an image before the model's processor sees it."""
    # Other processors scale an image up again, so a limit here would take away tokens that it has there.
    if "qwen" in _told(keys, names).lower():
        keys.differs(key, f"{how} Here the model's processor keeps it within that area.", {"data.max_pixels": pixels})
    else:
        keys.differs(key, f"{how} Here only the model's processor sizes it. data.max_pixels lowers its limit.")


def _told(keys: Keys, names: str) -> str:
    # An owner's or a parent folder's name says nothing about the model.
    return " ".join(str(keys.tree.get(key)).rstrip("/").rpartition("/")[2] for key in names.split())
