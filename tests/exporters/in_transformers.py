"""What the transformers on PYTHONPATH makes of some exports. Run as a script, with a file that lists them."""

import contextlib
import json
import sys
from pathlib import Path

TEXTS = [
    "Hello there, it's 1234.",
    " two  spaces\n\nand Déjà vu 你好 🙂",
    "<|im_start|>user\nHi<|im_end|> and<think>then</s><s> <tool>x<image>",
]
TURNS = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]
IDS = list(range(3, 40))


def tokenizer_facts(tokenizer):
    ids = [tokenizer.encode(text, add_special_tokens=dressed) for text in TEXTS for dressed in (True, False)]
    return {
        "ids": ids,
        "chat": tokenizer.apply_chat_template(TURNS, add_generation_prompt=True, return_dict=False),
        "decoded": [tokenizer.decode(each, skip_special_tokens=True) for each in ids],
        "special": sorted(set(tokenizer.all_special_ids)),
        "named": [getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad", "unk", "image")],
        "inputs": sorted(tokenizer("a")),
        "padding_side": tokenizer.padding_side,
        "size": len(tokenizer),
    }


def logits_of(model):
    import torch

    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([IDS]), use_cache=False).logits[0, -3:].flatten().tolist()


def read(kind, folder):
    import transformers

    if kind == "tokenizer":
        return tokenizer_facts(transformers.AutoTokenizer.from_pretrained(folder))
    if kind == "adapter":
        from peft import AutoPeftModelForCausalLM

        # The adapter names its base from the folder in which it was trained.
        with contextlib.chdir(Path(folder).parent.parent):
            return logits_of(AutoPeftModelForCausalLM.from_pretrained(folder))
    loader = transformers.AutoModelForImageTextToText if kind == "multimodal" else transformers.AutoModelForCausalLM
    return logits_of(loader.from_pretrained(folder))


def main(path):
    import transformers

    answers = {"version": transformers.__version__}
    for name, (kind, folder) in json.loads(path.read_text()).items():
        try:
            answers[name] = read(kind, folder)
        except Exception as error:  # One case's failure must not hide the others'.
            answers[name] = repr(error)
    path.write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
