"""How LLaMA-Factory trains a vision model. It reads images only where a dataset names their column."""

from ftpipe.config.importing import images
from ftpipe.config.importing.ledger import Keys

_FAMILY = "model_name_or_path template"
_FROZEN = "freeze_vision_tower freeze_multi_modal_projector"


def has_images(keys: Keys) -> bool:
    """The data must have been translated."""
    sources = keys.ledger.settings.get("data.path", [])
    return any(isinstance(each, dict) and "images" in each.get("columns", {}) for each in sources)


def translate(keys: Keys) -> None:
    if not has_images(keys):
        keys.needless(f"image_max_pixels image_min_pixels media_dir {_FROZEN}", "No dataset has a column of images.")
        return
    images.check_family(keys, "template", _FAMILY)
    pixels = int(keys.number("image_max_pixels", 768 * 768))
    images.limit(keys, "image_max_pixels", pixels, _FAMILY, f"There, an image is first shrunk to {pixels} pixels.")
    if "image_min_pixels" in keys:
        keys.differs("image_min_pixels", "Only the model's processor enlarges a small image.")
    keys.differs("media_dir", "An image's path starts at its data file's folder. There, at media_dir or dataset_dir.")
    _trained_parts(keys)


def _trained_parts(keys: Keys) -> None:
    tower, projector = (keys.get(key, bool) is False for key in _FROZEN.split())
    if keys.ledger.settings.get("method") != "full":
        # The projector gets no adapter there, unless lora_target names its layers.
        if tower:
            keys.differs(_FROZEN, images.PROJECTOR_IN_FULL, {"method.vision": "tower"})
        elif projector and keys.names("lora_target") not in ([], ["all"]):
            keys.differs(_FROZEN, "The projector gets no adapter. method.vision=projector trains it in full.")
        else:
            keys.translate(_FROZEN, {"method.vision": "frozen"})
    elif tower and not projector:
        keys.differs(_FROZEN, "The projector trains whenever the tower does.", {"method.vision": "tower"})
    else:
        keys.translate(_FROZEN, {"method.vision": "tower" if tower else "projector" if projector else "frozen"})
