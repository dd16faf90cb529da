"""Writes a GGUF file, with its metadata, vocabulary and tensors. One tensor is in memory at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType, GGUFWriter, TokenType
from torch import Tensor

from ftpipe.data.chat.exported_template import against_server_defaults
from ftpipe.exporters.format import ExportInputs
from ftpipe.exporters.gguf.families import Architecture, Family, Unsupported, architecture_of
from ftpipe.exporters.gguf.tokenization import SPACE, Rules, rules_of, served_prompt_of
from ftpipe.exporters.merged_tensors import MergedTensors
from ftpipe.models.layers import text_modules
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.progress import Reporter

_LARGEST_F16 = float(np.finfo(np.float16).max)
_VALUE_TYPES = {
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    bool: GGUFValueType.BOOL,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
# llama.cpp convolves in f32 only, and a rounded router would pick other experts.
_NEVER_ROUNDED = ("ssm_conv1d", "ffn_gate_inp")
_VALUES_AT_ONCE = 1 << 24
_SUFFIXES = (".weight", ".bias", ".scale")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def write_directly(trained: ExportInputs, path: Path, number_format: str, reporter: Reporter) -> None:
    merged = MergedTensors(trained, reporter)
    architecture = architecture_of(merged.base.model.config)
    family, blanks = architecture.family, _gguf_tensors(merged, architecture, as_blanks=True)
    shapes = {name: tuple(blank.shape) for name, blank in blanks}
    kinds = {name: _tensor_type(name, shape, Kind[number_format.upper()]) for name, shape in shapes.items()}
    rows = shapes["token_embd.weight"][0]
    with closing(gguf.GGUFWriter(path, family.name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{number_format.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in {**architecture.values, "vocab_size": rows}.items():
            writer.add_key_value(f"{family.name}.{key}", value, _VALUE_TYPES[type(value)])
        _add_vocabulary(writer, trained, rows, family)
        # llama-server's defaults: greedy, and with a request's temperature, from the whole distribution.
        writer.add_sampling_temp(0.0)
        writer.add_sampling_top_k(0)
        writer.add_sampling_top_p(1.0)
        writer.add_sampling_min_p(0.0)
        for name, shape in shapes.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kinds[name]))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _gguf_tensors(merged, architecture, as_blanks=False):
            writer.write_tensor_data(_encoded(name, tensor, kinds[name]))
            # Free it before the next one is merged.
            del tensor


def _tensor_type(name: str, shape: tuple[int, ...], wanted: Kind) -> Kind:
    """Choose a tensor's GGUF data type. Norms and biases stay in f32, as llama.cpp requires."""
    # llama.cpp also needs a quantized row to consist of whole blocks.
    if len(shape) == 1 or _tensor_role(name) in _NEVER_ROUNDED:
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Kind.F16 if shape[-1] % block else wanted


def _encoded(name: str, tensor: Tensor, kind: Kind) -> np.ndarray:
    """Quantize a tensor a few rows at a time, since a large embedding can take 11 GB in fp32."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, _VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        values = rows[start : start + step].float().contiguous().numpy()
        if kind == Kind.F16 and max(values.max(), -values.min()) > _LARGEST_F16:
            raise FtpipeError(f"The merged {name} is too large for f16. Use export.quantization=bf16.")
        encoded[start : start + step] = gguf.quantize(values, kind).view(np.uint8)
    return encoded


def _gguf_tensors(
    merged: MergedTensors, architecture: Architecture, *, as_blanks: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the file's tensors by name. With `as_blanks` they are meta tensors, and no weight is read."""
    base, family, config = merged.base, architecture.family, architecture.config
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
    known, modules = gguf.get_tensor_name_map(key, config.num_hidden_layers), text_modules(base.model)
    # A tied head goes by the embedding's name, which comes first. llama.cpp then uses that for both.
    groups = {base.aliases.get(group.first_parameter, [""])[0]: group for group in base.groups}
    for parameter, group in groups.items():
        # Left out are towers, and what transformers never loads, such as a draft head.
        if not parameter or parameter.rpartition(".")[0] not in modules:
            continue
        names = _names(parameter, family, known)
        # Experts that the files hold apart are stacked here, as in loading.
        [tensor] = [base.tensors[parameter]] if as_blanks else group.as_loaded(merged.__getitem__).values()
        yield from _arranged(architecture, names, tensor.detach())
        del tensor
    if (divisors := family.rope_divisors(config)) is not None:
        yield "rope_freqs.weight", divisors


def _tensor_role(name: str) -> str:
    """Return a GGUF tensor's name without its block and suffix: attn_q for blk.0.attn_q.weight."""
    return name.split(".")[2 if name.startswith("blk.") else 0]


def _names(parameter: str, family: Family, known: gguf.TensorNameMap) -> list[str]:
    plain = parameter.replace("language_model.", "")
    end = next((end for end in family.spellings if plain.endswith(f".{end}")), "")
    spelt = [plain.removesuffix(end) + each for each in family.spellings.get(end, [""])]
    names = [name for each in spelt if (name := known.get_name(each, try_suffixes=_SUFFIXES))]
    if len(names) != len(spelt):
        raise Unsupported(f"llama.cpp has no place for its {parameter}")
    return names


def _arranged(architecture: Architecture, names: list[str], tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Convert one model parameter to its GGUF tensors, splitting it if it is fused."""
    parts = tensor.chunk(len(names), -2) if len(names) > 1 else [tensor]
    for name, part in zip(names, parts, strict=True):
        yield name, architecture.family.arranged(architecture.config, _tensor_role(name), part)


def _add_vocabulary(writer: GGUFWriter, trained: ExportInputs, rows: int, family: Family) -> None:
    """Write the tokenizer into the GGUF file, padding or cutting the vocabulary to the embedding's size."""
    served, stops = served_prompt_of(trained), trained.stop_ids
    tokenizer, rules = served.tokenizer, rules_of(served.tokenizer)
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    tokens = [texts.get(number, f"[unused row {number}]") for number in range(rows)]
    kinds = _token_types(tokenizer, rules, texts)
    shown = [number for number in kinds if texts[number] in family.shown_tokens]
    kinds |= dict.fromkeys([*shown, *trained.answers.ordinary_tokens], TokenType.USER_DEFINED)
    fits_own = not rules.pre_tokenizer and rules.spacing == "never" and served.adds_bos
    own_model = family.own_tokenizer if fits_own else None
    writer.add_tokenizer_model(own_model or ("gpt2" if rules.pre_tokenizer else "llama"))
    writer.add_tokenizer_pre(own_model or rules.pre_tokenizer or "default")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kinds.get(number, TokenType.UNUSED)) for number in range(rows)])
    # Ollama picks its tokenizer by the family, whatever the file names.
    if rules.pre_tokenizer or family.own_tokenizer:
        writer.add_token_merges([" ".join(pair) for pair in rules.merges])
    if not rules.pre_tokenizer:
        writer.add_token_scores(_scores(tokens, rules))
        writer.add_add_space_prefix(served.adds_spaces)
    named = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    # llama.cpp stops on three named tokens, and Ollama's own engine on a list. Each guesses an `eot` if none is named.
    named |= dict(zip(("eos", "eot", "eom"), stops * 2 if len(stops) == 1 else stops, strict=False))
    for name, number in named.items():
        if number is not None and number < rows:
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", number)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)
    # With a family's own tokenizer, llama.cpp adds BOS anyway, and Ollama would add a second to its renderer's.
    writer.add_add_bos_token(served.adds_bos and not (own_model and served.renderer))
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        own = tokenizer.chat_template
        lead = against_server_defaults(served.renderer) if served.renderer else ""
        lead += "{{ ' ' }}" if served.lead else ""
        templates = own if isinstance(own, dict) else {"default": own}
        writer.add_chat_template([{"name": name, "template": lead + text} for name, text in templates.items()])


def _token_types(tokenizer: Any, rules: Rules, texts: dict[int, str]) -> dict[int, TokenType]:
    kinds = dict.fromkeys(texts, TokenType.NORMAL)
    for number, token in tokenizer.added_tokens_decoder.items():
        # Gemma lists runs of blanks as added tokens. Merges make the same ones, and Ollama would match the shortest.
        if rules.pre_tokenizer or token.content.replace(SPACE, "").strip():
            kinds[number] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if not rules.pre_tokenizer:
        kinds |= {number: TokenType.BYTE for number, text in texts.items() if _BYTE.fullmatch(text)}
    return kinds


def _scores(tokens: list[str], rules: Rules) -> list[float]:
    """Turn BPE merge ranks into token scores. llama.cpp merges by highest score, transformers by earliest merge."""
    ranks: dict[str, int] = {}
    for pair in rules.merges:
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]
