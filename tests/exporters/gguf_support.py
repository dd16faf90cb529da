"""Tiny models with each kind of tokenizer, and their GGUF exports, made without training."""

import io
import json
from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast

from ftpipe.data.probe_rows import ProbeRow
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.format import ExportInputs
from ftpipe.exporters.settings import ExportSettings
from ftpipe.models.files import find_model
from ftpipe.models.loading import auto_class
from ftpipe.models.settings import ModelSettings
from ftpipe.pipeline.cache_store import Store
from tests.support import CHATML, Recorder, chat_rows

needs_llama_cpp = pytest.mark.usefixtures("llama_cpp")
needs_ollama = pytest.mark.usefixtures("ollama")

TEXTS = [
    "It costs 1234567.89, or 12% of 2024's. WE'LL see; they've gone.",
    "Déjà vu in São Paulo: naïve Ærø, Straße, Ελλάδα, Привет",
    "你好，世界。日本語のテキスト 한국어 🙂👍🏽",
    "def camelCase(x):\n\tif x >= 10:\n        return {'a': [x, 0x1F]}  # see a/b/\n\n\nprint(f(3))\r\nend",
]
_CORPUS = [*TEXTS * 20, *(f"system user assistant {row['question']} {row['answer']}" for row in chat_rows(30))]
_TAGS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"]
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOWER = {**_SIZES, "image_size": 16, "patch_size": 4, "head_dim": 16}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
}
_WRAPPERS = {
    "mistral3": {"vision_config": {**_TOWER, "model_type": "pixtral"}},
    "gemma3": {"vision_config": _TOWER, "mm_tokens_per_image": 4},
    "qwen3_5": {"vision_config": _QWEN_TOWER, "tie_word_embeddings": True},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER},
    "gemma4": {"vision_config": {**_TOWER, "num_key_value_heads": 4, "position_embedding_size": 16}},
    "gemma4_unified": {},
}
_GEMMA_4_TAGS = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']


def byte_level(*splitters, use_regex=False, ignore_merges=False, normalizer=None, adds_bos=False, template=CHATML):
    """Its merges cross every boundary, so that another way of splitting gives other tokens."""
    backend = Tokenizer.from_str(_byte_level_merges())
    backend.model.ignore_merges, backend.normalizer = ignore_merges, normalizer
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splitters, last]), decoders.ByteLevel()
    return _dressed(backend, adds_bos, template)


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def sentencepiece(spacing, template=CHATML):
    """Trained by SentencePiece and converted by transformers, as the published ones were."""
    from transformers.tokenization_utils_base import generate_merges

    pieces = _pieces()
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, generate_merges(vocabulary, pieces), byte_fallback=True))
    mark = normalizers.Replace(" ", "▁")
    if spacing == "never":
        backend.normalizer, backend.pre_tokenizer = mark, pre_tokenizers.Split(" ", "merged_with_previous")
        backend.add_tokens([AddedToken(blanks, normalized=False) for blanks in ("\n", "\n\n", "\n\n\n", "▁▁")])
    elif spacing == "every":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spacing, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return _dressed(backend, True, template)


def gemma4_tokenizer(template, adds_bos=False):
    """As published: runs of newlines come from merges, and the template writes BOS."""
    from transformers.tokenization_utils_base import generate_merges

    pieces = {"<pad>": 0, "<eos>": 0, "<bos>": 0, **_pieces(), "\n": 0, "\n\n": -1, "\n\n\n": -2}
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    merges = generate_merges(vocabulary, pieces)
    tokenizer = GemmaTokenizer(vocabulary, merges, chat_template=template, add_bos_token=adds_bos)
    tokenizer.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in _GEMMA_4_TAGS])
    return tokenizer


def save_model(folder, tokenizer, family="llama", *, stacked=False, **config):
    """With random norms and biases too, which transformers starts at one and zero, and with spare embedding rows."""
    text = {**_SIZES, "num_key_value_heads": 2, "vocab_size": len(tokenizer) + 5, "initializer_range": 0.15}
    text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    text |= config
    # transformers writes into the lists and mappings that it is given.
    config = AutoConfig.for_model(
        family, **deepcopy({"text_config": text, **_WRAPPERS[family]} if family in _WRAPPERS else text)
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(config).from_config(config).eval()
        scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for parameter in (each for each in [*model.parameters(), *scalars] if each.dim() == 1):
            parameter += 0.2 * torch.randn_like(parameter)
        # As transformers starts it, the state of linear attention fades within a token or two.
        for parameter in (each for name, each in model.named_parameters() if name.endswith("A_log")):
            parameter -= 4
    model.save_pretrained(folder, save_original_format=not stacked)
    tokenizer.save_pretrained(folder)
    return model


def files_of(folder):
    return find_model(ModelSettings(name=str(folder)), Store(folder.parent / "cache", Recorder()))


def untrained(folder, *, system=None, is_chat=True, stop="</s>", **settings):
    """The model in `folder`, as if training had changed nothing."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    save_file({}, weights := folder.parent / "nothing.safetensors")
    ids = tokenizer.encode(" ".join(TEXTS * 2))[:60]
    return ExportInputs(
        base=files_of(folder),
        precision="fp32",
        weights_file=weights,
        adapter_folder=None,
        prompt_format=PromptFormat(
            tokenizer_folder=folder,
            stop_token_ids=[tokenizer.convert_tokens_to_ids(stop)],
            chat_token_ids=[],
            probe=[ProbeRow(ids, [0, 7, 30, len(ids) - 1])],
            system=system,
            is_chat=is_chat,
            template_date="2026-01-01",
        ),
        settings=ExportSettings(**{"quantization": "f16", **settings}),
    )


@torch.no_grad()
def plain_log_probabilities(model, probe):
    rows = [model(torch.tensor([row.ids])).logits[0, row.positions] for row in probe]
    return torch.cat(rows).float().log_softmax(-1).numpy()


def kl(truth, other):
    return float((np.exp(truth) * (truth - other)).sum(-1).mean())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@cache
def _byte_level_merges():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pieces = [text[start : start + 6] for text in _CORPUS for start in range(len(text))]
    backend.train_from_iterator(
        pieces, trainers.BpeTrainer(vocab_size=640, initial_alphabet=alphabet, show_progress=False)
    )
    return backend.to_str()


@cache
def _pieces():
    import sentencepiece

    options = {"model_type": "bpe", "vocab_size": 520, "byte_fallback": True, "split_digits": True, "minloglevel": 2}
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "character_coverage": 0.98}
    blanks = {"allow_whitespace_only_pieces": True, "num_threads": 1}
    lines = (line for text in _CORPUS for line in text.splitlines())
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options, **plain, **blanks)
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return {model.id_to_piece(number): model.get_score(number) for number in range(len(model))}


def _dressed(backend, adds_bos, template):
    backend.add_special_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    if adds_bos:
        first = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=first)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
