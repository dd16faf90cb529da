"""The model architectures that the MLX backend supports, with their configs read as transformers reads them.

Adapters and exports are later loaded in transformers, so MLX must build the same model. But mlx-lm has different
defaults and ignores unknown fields, such as `rope_parameters` and most attention windows. An architecture is therefore
accepted only if the tests compare it with transformers.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any, NoReturn

from ftpipe.pipeline.errors import InputError

_COMMON = {"rope_theta": 1e4, "tie_word_embeddings": False, "hidden_act": "silu"}
_GEMMA = {
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_BY_TYPE: dict[str, dict[str, Any]] = {
    "cohere": {"rope_theta": 5e5, "tie_word_embeddings": True, "pad_token_id": 0},
    "gemma2": _GEMMA,
    "gemma3_text": {**_GEMMA, "rope_theta": 1e6, "vocab_size": 262208, "max_position_embeddings": 131072},
    "granite": {"attention_bias": False, "mlp_bias": False},
    "llama": {},
    "mistral": {"sliding_window": 4096},
    "olmo2": {"pad_token_id": 1},
    "phi": {"hidden_act": "gelu_new", "partial_rotary_factor": 0.5},
    "phi3": {"pad_token_id": 32000, "original_max_position_embeddings": 4096},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "smollm3": {"rope_theta": 2e6, "tie_word_embeddings": True, "pad_token_id": 128004},
}
# By model type, transformers' defaults for the fields that a config.json leaves out.
DEFAULTS = {name: _COMMON | own for name, own in _BY_TYPE.items()}
_MULTIMODAL = {"gemma3": "gemma3_text"}
_YARN_OPTIONS_THAT_DIFFER = ("attention_factor", "mscale", "mscale_all_dim")
# Importing mlx_lm itself imports torch, through transformers, and lowers the process's limit on open files.
# Its models/ folder does neither, so that is imported as a separate package.
_PACKAGE = "ftpipe_mlx_lm_models"


class Architecture:
    def __init__(self, model_name: str, whole: dict[str, Any]) -> None:
        """Parse a config.json, and refuse an unsupported model before its weights are downloaded."""
        self.model_name = model_name
        # The language model's type.
        self.kind: str = _MULTIMODAL.get(whole["model_type"], whole["model_type"])
        if self.kind not in DEFAULTS:
            raise InputError(
                f"model.name={model_name} is of the type {self.kind}, which device=mlx cannot train. "
                f"It trains {', '.join(sorted([*DEFAULTS, *_MULTIMODAL]))}. Use one of those, or device=cpu."
            )
        self.is_multimodal = self.kind != whole["model_type"]
        stored = whole["text_config"] if self.is_multimodal else whole
        self.config: dict[str, Any] = {**DEFAULTS[self.kind], **stored, "model_type": self.kind}
        # Only a model that is stored in MLX's quantized format has this field.
        self.quantization: dict[str, Any] = whole.get("quantization") or {}
        # transformers' name for the module that holds the embeddings and the decoder blocks.
        self.trunk_name = "model.language_model" if self.is_multimodal else "model"
        self._check_options()

    def layer_types(self) -> list[str]:
        config, layers = self.config, range(self.config["num_hidden_layers"])
        if self.kind in ("gemma2", "gemma3_text"):
            period = 2 if self.kind == "gemma2" else config.get("sliding_window_pattern", 6)
            slides = [(layer + 1) % period > 0 for layer in layers]
        elif self.kind in ("qwen2", "qwen3") and config.get("use_sliding_window"):
            slides = [layer >= config.get("max_window_layers", 28) for layer in layers]
        elif self.kind in ("mistral", "phi3"):
            slides = [True for _ in layers]
        else:
            return ["full_attention" for _ in layers]
        return config.get("layer_types") or ["sliding_attention" if each else "full_attention" for each in slides]

    def refuse(self, what: str, fix: str = "Use device=cpu.") -> NoReturn:
        raise InputError(f"model.name={self.model_name} has {what}, which device=mlx does not support. {fix}")

    def _check_options(self) -> None:
        """Refuse config options that transformers implements and mlx-lm's code for this model type does not."""
        config, is_gemma = self.config, self.kind.startswith("gemma")
        activation = "hidden_activation" if is_gemma else "hidden_act"
        if config[activation] != DEFAULTS[self.kind][activation]:
            self.refuse(f"{activation}={config[activation]}")
        caps = ["attn_logit_softcapping", "final_logit_softcapping"]
        lacking = {"gemma3_text": caps, "smollm3": ["use_sliding_window"]}.get(self.kind, [])
        for option in ("use_bidirectional_attention", "qk_layernorm", *lacking):
            if config.get(option):
                self.refuse(f"{option}={config[option]}")
        for cap in caps:
            if self.kind == "gemma2" and not config.get(cap, True):
                self.refuse(f"{cap}=null")


def rope_parameters(architecture: Architecture, layer_type: str) -> dict[str, Any]:
    """Return a layer type's rotary embedding parameters, from the config format of transformers 4 or 5."""
    config = architecture.config
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = config["rope_theta"]
    if architecture.kind == "gemma3_text" and layer_type == "sliding_attention":
        given, theta = given.get(layer_type) or {}, config.get("rope_local_base_freq", 1e4)
    given = given.get(layer_type, given)
    kind = given.get("rope_type") or given.get("type") or "default"
    if architecture.kind == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    original = "original_max_position_embeddings"
    return {
        "rope_theta": theta,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        **{name: value for name, value in given.items() if value is not None},
        original: config.get(original) or given.get(original) or config.get("max_position_embeddings"),
        "type": kind,
    }


def fixed_up_to(architecture: Architecture) -> int | None:
    """Return the sequence length above which transformers rescales RoPE dynamically, or None if it never does."""
    rope = rope_parameters(architecture, "full_attention")
    lengths = {
        "longrope": rope["original_max_position_embeddings"],
        "dynamic": architecture.config.get("max_position_embeddings"),
    }
    return lengths.get(rope["type"])


def make_rope(architecture: Architecture, layer_type: str, unscaled: Any) -> Any:
    """Build a layer's rotary embedding with the config's RoPE scaling, to replace mlx-lm's `unscaled` one."""
    code, rope = model_code("rope_utils"), rope_parameters(architecture, layer_type)
    kind, context = rope["type"], architecture.config.get("max_position_embeddings")
    if kind == "longrope":
        original = rope["original_max_position_embeddings"]
        # mlx-lm applies the long factors at every length. Within `fixed_up_to`, the short ones are right.
        return code.SuScaledRoPE(
            unscaled.dims,
            rope["rope_theta"],
            rope["factor"] * original if "factor" in rope else context,
            original,
            long_factor=rope["short_factor"],
            long_mscale=rope.get("attention_factor"),
        )
    if kind not in ("default", "dynamic", "linear", "llama3", "yarn"):
        architecture.refuse(f"the position encoding {kind}")
    if kind == "yarn" and (rope.keys() & _YARN_OPTIONS_THAT_DIFFER or not rope.get("truncate", True)):
        architecture.refuse("a YaRN position encoding with a scale or truncation of its own")
    scaling = None if kind == "dynamic" else rope
    return code.initialize_rope(unscaled.dims, rope["rope_theta"], unscaled.traditional, scaling, context)


def model_code(name: str) -> Any:
    """Import `mlx_lm.models.<name>` without importing the rest of mlx-lm."""
    if _PACKAGE not in sys.modules:
        library = importlib.util.find_spec("mlx_lm")
        assert library and library.origin
        spec = importlib.util.spec_from_file_location(_PACKAGE, Path(library.origin).parent / "models" / "__init__.py")
        assert spec
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")
