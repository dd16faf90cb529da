"""Writes a model card's Python example, which loads an export as it was trained and gives `predict`'s answer."""

import os
from pathlib import Path, PurePath

from ftpipe.exporters.format import ExportInputs
from ftpipe.models.layers import is_linear, quantizable_layers
from ftpipe.models.loading import empty_model, load_config

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_TEXT = 'inputs = tokenizer("The start of a text", return_tensors="pt")'
_CHAT = """messages = [{"role": "user", "content": "Your prompt"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_IMAGE = """content = [{"type": "image", "path": "picture.png"}, {"type": "text", "text": "Your prompt"}]
messages = [{"role": "user", "content": content}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)"""
_NOT_AS_TRAINED = (
    "**This code gives a slightly different model.** The adapter was trained on {}, which transformers cannot load. "
    "The check above used that base. The run's `merged` export is the trained model.\n\n"
)


def merged_usage(trained: ExportInputs) -> str:
    loading = f'model = {_model_class(trained)}.from_pretrained(place, device_map="auto"{_trust(trained)})'
    return _example(trained, [], [], [loading])


def adapter_usage(trained: ExportInputs, folder: Path) -> str:
    """Return the example for the adapter in `folder`."""
    names, imports = ["GenerationConfig"], ["from peft import PeftConfig, PeftModel"]
    lines = ["base = PeftConfig.from_pretrained(place).base_model_name_or_path"]
    options = f'dtype="{DTYPE_NAMES[trained.precision]}", device_map="auto"{_trust(trained)}'
    if trained.base.commit:
        options = f'revision="{trained.base.commit}", {options}'
    elif set((to_project := PurePath(os.path.relpath(trained.project, folder.resolve()))).parts) == {".."}:
        lines.append(f'base = f"{{place}}/{to_project.as_posix()}/{{base}}"  # Or wherever the base model is.')
    if (quantization := trained.quantization) and quantization.format == "bitsandbytes":
        names.append("BitsAndBytesConfig")
        lines.append(_four_bits(trained, is_double=quantization.double_quant))
        options += ", quantization_config=four_bits"
    lines.append(f"model = {_model_class(trained)}.from_pretrained(\n    base, {options}\n)")
    if trained.has_grown:
        rows = f"max({trained.prompt_format.vocabulary_size}, model.get_input_embeddings().num_embeddings)"
        lines.append(f"model.resize_token_embeddings({rows})")
    # peft reads no generation config, which would leave the base's stop tokens and repetition penalty.
    lines.append("model.generation_config = GenerationConfig.from_pretrained(place)")
    lines.append("model = PeftModel.from_pretrained(model, place)")
    caveat = _NOT_AS_TRAINED.format(trained.unloadable_base) if trained.unloadable_base else ""
    return caveat + _example(trained, imports, names, lines)


def _example(trained: ExportInputs, imports: list[str], names: list[str], loading: list[str]) -> str:
    own, limit, skips = trained.prompt_format, trained.most_new_tokens, not trained.answers.has_special_markup
    reader, reader_class = ("processor", "AutoProcessor") if own.has_images else ("tokenizer", "AutoTokenizer")
    lines = [
        *imports,
        f"from transformers import {', '.join(sorted([_model_class(trained), reader_class, *names]))}\n",
        'place = "."  # This folder, or its id on the Hub.',
        *loading,
        f"{reader} = {reader_class}.from_pretrained(place{_trust(trained)})\n",
        _IMAGE if own.has_images else _CHAT if own.is_chat else _TEXT,
        f"outputs = model.generate(**inputs.to(model.device), max_new_tokens={limit}, do_sample=False)",
        f'print({reader}.decode(outputs[0, inputs["input_ids"].shape[1] :], skip_special_tokens={skips}))',
    ]
    return "```python\n" + "\n".join(lines) + "\n```\n"


def _four_bits(trained: ExportInputs, *, is_double: bool) -> str:
    options = [
        "load_in_4bit=True",
        'bnb_4bit_quant_type="nf4"',
        f"bnb_4bit_use_double_quant={is_double}",
        f'bnb_4bit_compute_dtype="{DTYPE_NAMES[trained.precision]}"',
    ]
    if trained.prompt_format.has_images:
        question = ["modules that stay whole", trained.base.config]
        skipped = trained.base.store.memoize(question, lambda: {"names": _unquantized_modules(trained)})["names"]
        options.append(f"llm_int8_skip_modules={skipped!r}")
    return "four_bits = BitsAndBytesConfig(\n" + "".join(f"    {option},\n" for option in options) + ")"


def _unquantized_modules(trained: ExportInputs) -> list[str]:
    """Return the largest modules in which training quantized no layer, such as the vision tower."""
    base, trusts = trained.base, trained.trust_remote_code
    model = empty_model(base.name, load_config(base.name, base.folder, trusts), trusts)

    def paths_to(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]

    quantized = {path for name in quantizable_layers(model) for path in paths_to(name)}
    others = [name for name, module in model.named_modules() if is_linear(module) and name not in quantized]
    return sorted({next(path for path in paths_to(name) if path not in quantized) for name in others})


def _model_class(trained: ExportInputs) -> str:
    return "AutoModelForImageTextToText" if trained.prompt_format.has_images else "AutoModelForCausalLM"


def _trust(trained: ExportInputs) -> str:
    return ", trust_remote_code=True" if trained.trust_remote_code else ""
