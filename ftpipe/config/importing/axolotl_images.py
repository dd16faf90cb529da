"""How Axolotl trains a vision model. It reads images only where the config names a processor."""

import re
from math import prod

from ftpipe.config.importing import images
from ftpipe.config.importing.ledger import Keys

_FAMILY = "base_model processor_type chat_template"
_OF_THE_LANGUAGE_MODEL = re.compile(r"\^?(model\\?\.)?(language|text)_model")


def has_images(keys: Keys) -> bool:
    return "processor_type" in keys


def translate(keys: Keys) -> None:
    """The method and the data must have been translated."""
    if not has_images(keys):
        keys.needless("freeze_mm_modules", "Only the language model is trained, on text.")
        keys.needless("image_size image_resize_algorithm", "Without processor_type, Axolotl reads no images.")
        return
    images.check_family(keys, "processor_type", _FAMILY)
    keys.differs(
        "processor_type",
        "Images are detected in the rows. If they are web addresses, add data.fetch_images=true to the command. "
        "Only answers are trained, also where Axolotl trains a family's prompts, as LLaVA's: data.train_on=all.",
    )
    if keys.on("skip_prepare_dataset"):
        keys.differs("skip_prepare_dataset", "data.max_length holds, and counts images. There, no row is too long.")
    keys.needless("skip_prepare_dataset", "Switched off.")
    if any(isinstance(each, dict) and "columns" in each for each in keys.ledger.settings.get("data.path", [])):
        keys.differs("", "Where columns are named, a column of images must be too. Add `images: COLUMN` to them.")
    _size(keys)
    _trained_parts(keys)


def _size(keys: Keys) -> None:
    if "image_size" in keys:
        size = keys.tree["image_size"]
        sides = size if isinstance(size, list) else [size, size]
        if len(sides) == 2 and all(type(side) is int and side > 0 for side in sides):
            images.limit(
                keys, "image_size", prod(sides), _FAMILY, "There, an image is padded or stretched to this size."
            )
        else:
            keys.cannot("image_size", "It must be a number of pixels, or a width and a height.")
    if "image_resize_algorithm" in keys:
        keys.differs("image_resize_algorithm", "The model's processor resamples images in its own way.")


def _trained_parts(keys: Keys) -> None:
    targets = keys.tree.get("lora_target_modules")
    if keys.on("freeze_mm_modules") or "unfrozen_parameters" in keys:
        note = "The projector is frozen too, also where Axolotl misses it by its name, as SmolVLM's."
        keys.translate("freeze_mm_modules", {"method.vision": "frozen"}, note)
    elif "adapter" not in keys:
        keys.translate("freeze_mm_modules", {"method.vision": "tower"}, "If no row has an image, remove it.")
    elif keys.on("lora_target_linear"):
        reason = f"There, the tower and the projector get adapters too. {images.PROJECTOR_IN_FULL}"
        keys.differs("lora_target_linear", reason, {"method.vision": "tower"})
    elif not (isinstance(targets, str) and _OF_THE_LANGUAGE_MODEL.match(targets)):
        keys.differs(
            "lora_target_modules",
            "Only the language model is adapted. There, so are a vision tower's layers with these names, if it has "
            "any. method.vision=tower adapts the whole tower.",
        )
    keys.needless("freeze_mm_modules", "No adapter goes on the vision tower.")
