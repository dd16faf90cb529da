"""The `method` settings, and the table of the methods that `method=` can name."""

from dataclasses import dataclass
from typing import Any, Literal

from ftpipe.data.settings import VISION_MODEL
from ftpipe.hardware.devices import BITSANDBYTES_DEVICES, DEVICES
from ftpipe.hardware.selection import Device
from ftpipe.methods.base import Frozen, Full, Method
from ftpipe.methods.lora import ADAPTED_EXPERTS, PLAIN_LAYERS, Dora, Lora, QLora
from ftpipe.methods.osft import Osft
from ftpipe.models.quantization import FourBitFormat, Quantization, four_bit_format
from ftpipe.pipeline.setting_declarations import Condition, build_from, setting, taking
from ftpipe.pipeline.unused_settings import only_with

METHODS: dict[str, type[Method]] = {
    "lora": Lora,
    "qlora": QLora,
    "dora": Dora,
    "full": Full,
    "osft": Osft,
}


def four_bit_format_of(method: str, device: str) -> FourBitFormat | None:
    """Return the 4-bit format to which this method quantizes the base on this device, or None."""
    return DEVICES[device].four_bit_format if METHODS[method].quantizes_base else None


NOT_DOUBLE_QUANTIZED = Condition(
    "a base that is not stored with double quantization",
    "on {model}, which is stored with double quantization",
    "name the unquantized model",
    for_values=(False,),
)
TRAINING_IMAGES = Condition(
    "training rows with images", "where no training row has an image", for_values=("projector", "tower")
)


def _needs(name: str, *more: Condition) -> list[Condition]:
    """Return the conditions under which `method.<name>` may be set, such as a suitable method being chosen."""
    return [only_with("method.name", *taking(METHODS, name)), *more]


@dataclass(frozen=True)
class MethodSettings:
    name: str = setting("lora", "Chosen with `method=`.", "train", choices=tuple(METHODS))
    rank: int = setting(16, "The adapter's rank.", "train", at_least=1, at_most=65_536, needs=_needs("rank"))
    alpha: float = setting(32.0, "The adapter is scaled by alpha / rank.", "train", above=0, needs=_needs("alpha"))
    rslora: bool = setting(False, "Scale by alpha / √rank instead (rsLoRA).", "train", needs=_needs("rslora"))
    dropout: float = setting(
        0.0, "Dropout on the adapter's input.", "train", at_least=0, below=1, needs=_needs("dropout", PLAIN_LAYERS)
    )
    targets: list[str] | None = setting(
        None,
        "The layers to adapt, such as `[q_proj,v_proj]`, `[layers.8-15]` or `[-experts]`. Unset: the linear layers "
        "of the blocks, without routers.",
        "train",
        needs=_needs("targets"),
        is_unordered=True,
    )
    modules_to_save: list[str] | None = setting(
        None,
        "Modules to train in full and store with the adapter, such as `[embed_tokens,lm_head]`.",
        "train",
        needs=_needs("modules_to_save"),
        is_unordered=True,
    )
    vision: Literal["frozen", "projector", "tower"] = setting(
        "frozen",
        "Which [vision parts](images.md#what-trains) train. `frozen` trains none, `projector` the projector, and "
        "`tower` the vision tower as well.",
        "train",
        needs=_needs("vision", VISION_MODEL, TRAINING_IMAGES),
        neutral="frozen",
    )
    expert_rank: int | Literal["full"] | None = setting(
        None,
        "The adapter's rank on each routed expert. Unset: `method.rank` divided by the number of experts active per "
        "token. `full` is `method.rank`, and suits a model without experts too.",
        "train",
        at_least=1,
        at_most=65_536,
        needs=_needs("expert_rank", ADAPTED_EXPERTS),
    )
    token_rows: Literal["auto", "added"] = setting(
        "auto",
        "Which tokens' embedding rows train beside the adapter. `auto` takes the added ones, and those of the chat "
        "template that are new to their role or look untrained.",
        "train",
        needs=_needs("token_rows"),
        neutral="auto",
    )
    legacy_experts: bool = setting(
        False,
        "Treat a mixture of experts as release 6b36cf5 did: no adapters for the experts, and no 4 bits.",
        "train",
        needs=_needs("legacy_experts"),
        neutral=True,
    )
    legacy_targets: bool = setting(
        False,
        "Leave a Gated DeltaNet's `out_proj` out of the default targets, as the stored runs of 0.1.0 do.",
        "train",
        needs=_needs("legacy_targets"),
        neutral=True,
    )
    double_quant: bool = setting(
        True,
        "Also quantize the 4-bit weights' scales (double quantization).",
        "train",
        needs=_needs("double_quant", only_with("device.kind", "auto", *BITSANDBYTES_DEVICES), NOT_DOUBLE_QUANTIZED),
    )
    unfreeze_rank_ratio: float = setting(
        0.25,
        "The share of each weight matrix's singular vectors that OSFT trains, starting from the smallest singular "
        "value.",
        "train",
        at_least=0,
        at_most=1,
        needs=_needs("unfreeze_rank_ratio"),
    )

    def build(self) -> Method:
        return Frozen() if self == FROZEN else build_from(METHODS[self.name], self)

    def build_adapter(self) -> Lora:
        method = self.build()
        assert isinstance(method, Lora)
        return method

    def quantization(self, model_config: dict[str, Any], device: Device) -> Quantization | None:
        """Return how to quantize the base model on loading, or None if it stays unquantized or is already 4-bit."""
        if four_bit_format(model_config) or not self.build().quantizes_base:
            return None
        return Quantization(device.type.four_bit_format, device.precision, self.double_quant, self.legacy_experts)

    @property
    def has_adapter(self) -> bool:
        return self.build().has_adapter

    @property
    def freezes_base(self) -> bool:
        """Return whether the base model's weights are frozen, and so can be stored in the compute dtype."""
        return self.has_adapter or self == FROZEN


FROZEN = MethodSettings(name="frozen")
