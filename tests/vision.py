"""Tiny random vision models with their families' real processors and templates, pictures, and plain answers."""

import json
import sys
from functools import cache
from importlib import import_module, resources

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast

from ftpipe.data.images import ImageSetup
from ftpipe.data.rows.column_detection import detect_shape
from ftpipe.data.rows.records import parse_record
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.data_paths import RawRow
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.objectives.sft import Sft
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example
from tests.backends.loaded import load
from tests.support import downloaded, tiny_tokenizer, write_rows

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
_SIGLIP = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 32, "patch_size": 4}
_QWEN_TOWER = {**_TOWER, "depth": 2, "num_heads": 4, "patch_size": 4, "out_hidden_size": 64}
_QWEN_TOWER |= {"num_position_embeddings": 16}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN = {
    "tokens": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
    "image": "<|image_pad|>",
    "processor": ("qwen3_vl", "Qwen3VLProcessor", {}),
    "pixels": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "size": {"shortest_edge": 256, "longest_edge": 2048},
    },
}
_MISTRAL_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{% elif m.role == 'system' %}[SYS]{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}[IMG]{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>' if m.role == 'assistant' else '[/INST]' }}{% endfor %}"
)
FAMILIES = {
    "idefics3": {
        "text": {"model_type": "llama"},
        "tower": _SIGLIP,
        "whole": {"scale_factor": 4, "pad_token_id": 0},
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "image": "<image>",
        "template": "idefics3",
        "processor": ("idefics3", "Idefics3Processor", {"image_seq_len": 4}),
        "pixels": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
    },
    "qwen3_vl": {
        **_QWEN,
        "text": {"rope_parameters": {**_ROPE, "mrope_section": [4, 2, 2]}},
        "tower": {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
        "template": "qwen3_vl",
    },
    "qwen3_5": {
        **_QWEN,
        "text": {
            "rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
        "tower": _QWEN_TOWER,
        "template": "qwen3_5_nothink",
    },
    "gemma3": {
        "text": {"sliding_window": 12, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16},
        "tower": {**_SIGLIP, "vision_use_head": False},
        "whole": {"mm_tokens_per_image": 16},
        "tokens": ["<start_of_turn>", "<end_of_turn>", "\n\n"],
        "named": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        "image": "<image_soft_token>",
        "template": "gemma3",
        "processor": ("gemma3", "Gemma3Processor", {"image_seq_length": 16}),
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    },
    "mistral3": {
        "text": {"model_type": "mistral", "sliding_window": None},
        "tower": {**_SIGLIP, "model_type": "pixtral", "head_dim": 8},
        "tokens": ["[INST]", "[/INST]", "[SYS]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "image": "[IMG]",
        "processor": ("pixtral", "PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2}),
        "pixels": {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 32}},
    },
}

# These work through the same code, and get fewer tests.
OTHERS = {
    "qwen2_5_vl": {
        **_QWEN,
        "text": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}},
        "tower": {**_TOWER, "depth": 2, "num_heads": 4, "patch_size": 4, "out_hidden_size": 64, "window_size": 16},
        "template": "qwen2_5_vl",
        "processor": ("qwen2_5_vl", "Qwen2_5_VLProcessor", {}),
    },
    "gemma4": {
        "text": {
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
            "global_head_dim": 16,
            "vocab_size_per_layer_input": 400,
            "hidden_size_per_layer_input": 8,
        },
        "tower": {
            **_SIGLIP,
            "num_key_value_heads": 4,
            "head_dim": 8,
            "pooling_kernel_size": 2,
            "position_embedding_size": 64,
        },
        "tokens": ["<|turn>", "<turn|>", "<|video|>"],
        "named": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        "image": "<|image|>",
        "template": "gemma4",
        "processor": ("gemma4", "Gemma4Processor", {}),
        "pixels": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
    },
    "llava": {
        "text": {"model_type": "llama"},
        "tower": {**_SIGLIP, "model_type": "clip_vision_model", "patch_size": 8},
        "tokens": ["[INST]", "[/INST]", "[SYS]", "[IMG]"],
        "image": "[IMG]",
        "processor": (
            "llava",
            "LlavaProcessor",
            {
                "patch_size": 8,
                "vision_feature_select_strategy": "default",
                "num_additional_image_tokens": 1,
                "image_token": "[IMG]",
            },
        ),
        "pixels": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32},
    },
}


def vision_model(folder, family):
    own, plain = (FAMILIES | OTHERS)[family], tiny_tokenizer()
    template = resources.files("trl") / "chat_templates" / f"{own.get('template')}.jinja"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        eos_token=plain.eos_token,
        pad_token=plain.pad_token,
        bos_token=plain.pad_token,
        extra_special_tokens=own.get("named", {}),
        chat_template=template.read_text() if "template" in own else _MISTRAL_TEMPLATE,
    )
    for token in own["tokens"]:
        tokenizer.add_tokens([token], special_tokens=bool(token.strip()))
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
    text = {**_SIZES, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1, **ids, **own["text"]}
    parts = {"text_config": text, "vision_config": dict(own["tower"])}
    config = AutoConfig.for_model(family, **parts, **own.get("whole", {}))
    config.image_token_id = tokenizer.convert_tokens_to_ids(own["image"])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        # Gemma's starts at zero, which would hide every image.
        for name, weight in model.named_parameters():
            if "mm_input_projection" in name:
                weight.data.normal_(std=0.2)
        if family == "gemma3":
            # Its rows begin with the padding token. Were that all zeros, the norms' gradients would overflow fp16.
            model.get_input_embeddings().weight.data[0].normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _, name, options = own["processor"]
    (folder / "preprocessor_config.json").write_text(json.dumps({**own["pixels"], "processor_class": name}))
    (folder / "processor_config.json").write_text(json.dumps({**options, "processor_class": name}))
    return folder


@cache
def own_processor(folder, family):
    """transformers' processor, put together by hand, since its loader wants torchvision for the video part."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    module, name, options = (FAMILIES | OTHERS)[family]["processor"]
    # Pixtral's module imports a helper from the torchvision file, which the Pillow file has too.
    pixtral = "transformers.models.pixtral.image_processing"
    sys.modules[f"{pixtral}_pixtral"] = import_module(f"{pixtral}_pil_pixtral")
    try:
        kind = getattr(import_module(f"transformers.models.{module}.processing_{module}"), name)
    finally:
        del sys.modules[f"{pixtral}_pixtral"]
    unchecked = type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    parts = {"image_processor": AutoImageProcessor.from_pretrained(folder), "tokenizer": tokenizer}
    return unchecked(**dict.fromkeys(kind.get_attributes()) | parts, chat_template=tokenizer.chat_template, **options)


def picture(seed, size=None):
    """Blocks of random colours, in a size that varies with the seed."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(blocks).resize(size or (24 + seed % 3 * 16, 40 - seed % 2 * 16), Image.Resampling.NEAREST)


def said(role, *parts):
    """A message in which a number stands for that picture."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "path": f"pictures/{each}.png"}
        for each in parts
    ]
    return {"role": role, "content": content}


def conversations():
    """Two questions on one image, one question on two, text alone, several images, and an image in a later turn."""
    opening = "Look at the garden by the river and the bridge."
    turns = [
        [(opening, 0, "What is by the stone?"), ("An apple.",)],
        [(opening, 0, "Which lantern is by the window?"), ("The harbour lantern, by the meadow.",)],
        [(opening, 3, "What is by the stone?"), ("A cloud.",)],
        [("What is item 3, by the forest?",), ("Item 3 is a candle.",)],
        [(1, 2, "Which has a bridge?"), ("The second.",)],
        [("What is a river?",), ("Water.",), (4, "And this?"), ("A garden.",), ("And", 5), ("A window.",)],
    ]
    return [[said(("user", "assistant")[at % 2], *parts) for at, parts in enumerate(each)] for each in turns]


def write_pictures(folder, count=7):
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        picture(seed).save(folder / "pictures" / f"{seed}.png")


def write_conversations(folder):
    write_pictures(folder)
    return write_rows(folder / "rows.jsonl", [{"messages": each} for each in conversations()])


def plain_inputs(processor, messages, folder, *, prompt=False):
    """What the processor makes of a conversation."""
    paths = [part["path"] for message in messages for part in message["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    images = {"images": [[Image.open(folder / each) for each in paths]]} if paths else {}
    return dict(processor(text=[text], **images, add_special_tokens=False, return_tensors="pt"))


def plain_answers(processor, messages, folder):
    """Each answer as a row of its own, labelled from the end of its prompt through the token that closes it."""
    for at in range(1, len(messages), 2):
        inputs = plain_inputs(processor, messages[: at + 1], folder)
        ids = inputs["input_ids"]
        start = plain_inputs(processor, messages[:at], folder, prompt=True)["input_ids"].shape[1]
        stop = len(ids[0]) - (not processor.tokenizer.decode(ids[0, -1:]).strip())
        labels = torch.full_like(ids, -100)
        labels[0, start:stop] = ids[0, start:stop]
        yield inputs, labels


def summed_loss(model, inputs, labels):
    logits = model(**inputs, use_cache=False).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")


def plain_loss(model, processor, rows, folder):
    answers = [each for messages in rows for each in plain_answers(processor, messages, folder)]
    return sum(summed_loss(model, *each) for each in answers) / sum((labels != -100).sum() for _, labels in answers)


def smolvlm():
    """Download the one real vision model that tests use, and return its folder."""
    return downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")


def processor_files(folder, max_pixels=None):
    return ProcessorFiles(folder.name, folder, json.loads((folder / "config.json").read_text()), max_pixels)


def image_encoder(folder, max_length=2048, max_pixels=None, **settings):
    images = ImageSetup(processor_files(folder, max_pixels), settings.get("fetch_images", False))
    return Encoder(
        AutoTokenizer.from_pretrained(folder),
        DataSettings(max_length=max_length, **settings),
        max_length,
        images=images,
    )


def encoded(encoder, row, folder, kind=None):
    """The outcome for a row that is a file of its own, and its sequences."""
    outcome = encoder.encode(RawRow(row, detect_shape([parse_record(row)], None, kind, "rows"), str(folder)))
    return outcome, outcome.rows[0] if outcome.rows else []


def vision_backend(folder, method=None, features=None, max_pixels=None, **options):
    images = {"has_images": True, "processor": processor_files(folder, max_pixels), "features": features}
    return load(folder, method, images=images, **options)


def plain_twin(backend, folder, **options):
    """A separately loaded model with the backend's weights, of which the same ones train."""
    from peft import PeftModel

    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager", **options)
    if any("lora" in name for name in backend.parameters):
        backend.save_adapter(adapter := folder.parent / f"{folder.name}-adapter")
        return PeftModel.from_pretrained(model, adapter, is_trainable=True).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in backend.parameters)
    return model.train()


def with_gradients(model, loss):
    loss.backward()
    named = {name.removeprefix("base_model.model.").replace(".default", ""): p for name, p in model.named_parameters()}
    trained = {name: each for name, each in named.items() if each.requires_grad}
    return loss.item(), {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}


def step_of(backend, sequences):
    """The backend's loss and gradients, on the CPU."""
    plan = plan_step([Example([each]) for each in sequences], Sft(), backend.execution)
    backend.compute_gradients(plan, 0, lambda _: None)
    trained = backend.parameters.items()
    gradients = {name: (torch.zeros_like(p) if p.grad is None else p.grad).cpu().clone() for name, p in trained}
    return backend.apply_gradients(0.0).loss, gradients
