"""Tiny models and data for tests and benchmarks. Only `smollm2` and `downloaded` fetch anything."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.fork_server import ForkedPopen, with_checkout

ROOT = Path(__file__).resolve().parent.parent
STAGES = ["prepare", "bound", "tokenize", "train", "export"]

CHATML = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_WORDS = [
    "river",
    "stone",
    "apple",
    "cloud",
    "garden",
    "window",
    "candle",
    "forest",
    "bridge",
    "harbour",
    "meadow",
    "lantern",
]


def chat_rows(n):
    """Distinct question/answer rows of varied length. A longer list starts with the shorter one."""

    def words(start, count):
        return " ".join(_WORDS[(start + step * 5) % len(_WORDS)] for step in range(count))

    return [
        {"question": f"What is item {row}, by the {words(row, 1 + row % 4)}?", "answer": f"Item {row} is {answer}."}
        for row in range(n)
        for answer in [words(row * 7, 1 + row * 3 % 11)]
    ]


def pair_rows(n):
    """The right answer over a short refusal."""
    return [{"prompt": row["question"], "chosen": row["answer"], "rejected": "No idea."} for row in chat_rows(n)]


def write_rows(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


@cache
def _tokenizer_json():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"system\nuser\n{row['question']}\nassistant\n{row['answer']}" for row in chat_rows(100)]
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def tiny_tokenizer():
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_tokenizer_json()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHATML,
    )


def tiny_model(folder, architecture="llama", **config_overrides):
    """Save a seeded random model with a ChatML tokenizer, and return its folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer()
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    config = AutoConfig.for_model(architecture, **{**settings, **config_overrides})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def smollm2():
    """Download the one real language model that tests use, and return its folder."""
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


def downloaded(name):
    from huggingface_hub import snapshot_download

    from ftpipe.models.files import commit_of_config

    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(name, revision=commit_of_config(name, None), allow_patterns=wanted))


@contextmanager
def inside(folder):
    before, environment = Path.cwd(), dict(os.environ)
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
        os.environ.clear()
        os.environ.update(environment)


class Recorder:
    """A reporter that keeps what it is told."""

    def __init__(self):
        self.lines, self.warnings = [], []
        self.info, self.warn = self.lines.append, self.warnings.append

    def debug(self, text):
        pass

    def progress(self, label, total=None, done=0):
        return nullcontext(self)

    def update(self, done, detail=None, *, announce=False):
        pass


@dataclass
class Run:
    record: dict
    path: Path
    # Read when the run ends, since a later run may write to the same folder.
    metrics: list

    @classmethod
    def of(cls, record):
        path = Path(record["path"]) if record.get("path") else None
        lines = (path / "metrics.jsonl").read_text() if path and (path / "metrics.jsonl").exists() else ""
        return cls(record, path, [json.loads(line) for line in lines.splitlines()])

    @property
    def losses(self):
        return [line["loss"] for line in self.metrics]

    @property
    def executed(self):
        return [name for name, stage in self.record["stages"].items() if stage["status"] != "cached"]


class Pipeline:
    """Runs ftpipe on a tiny model, in the current folder."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.data = write_rows(folder / "data.jsonl", chat_rows(40))
        self.base = [
            f"model.name={model}",
            f"data.path={self.data}",
            "device=cpu",
            "device.precision=fp32",
            "device.threads=1",
            "train.max_steps=3",
            "train.batch_size=4",
            "train.lr=2e-4",
        ]

    def overrides(self, *more):
        """The base overrides, less those that `more` replaces, then `more`."""
        keys = {line.partition("=")[0].lstrip("+~") for line in more}
        if "train.epochs" in keys:
            keys.add("train.max_steps")
        return [*(line for line in self.base if line.partition("=")[0] not in keys), *more]

    def run(self, *more):
        import ftpipe

        return Run.of(ftpipe.run(self.overrides(*more)))

    def command(self, *args, **options):
        """Run the command with exactly these arguments, and return the CompletedProcess."""
        with self.start(*args, **options) as process:
            try:
                output = process.communicate(timeout=600)
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def start(self, *args, fresh=False, env=None, **options):
        """Start the command. It finds torch and transformers imported already, unless it is to be `fresh`."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "text": True, **pipes, **options, "env": with_checkout(env or os.environ)}
        popen = subprocess.Popen if fresh else ForkedPopen
        return popen([sys.executable, "-m", "ftpipe", *map(str, args)], **options)


def rated_rows(n):
    """Two right answers, rated good, to each refusal, rated bad."""
    return [
        {"prompt": row["question"], "completion": row["answer"] if at % 3 else "No idea.", "label": at % 3 > 0}
        for at, row in enumerate(chat_rows(n))
    ]


def objective_settings(folder):
    """Write what each of these objectives needs, beside the usual rows, and return its settings by a name."""
    write_rows(folder / "rated.jsonl", rated_rows(14))
    tiny_model(folder / "teacher", hidden_size=64, num_hidden_layers=1, initializer_range=0.3)
    (folder / "rewards.py").write_text(
        "def spaces(completions, **_):\n    return [each.count(' ') for each in completions]\n"
    )
    grpo = "objective=grpo", f"objective.rewards=[{folder}/rewards.py:spaces]", "objective.samples=3"
    distill, short = ("objective=distill", f"objective.teacher={folder}/teacher"), "objective.max_new_tokens=4"
    return {
        "kto": ["objective=kto", f"data.path={folder}/rated.jsonl", "data.eval_rows=3"],
        "grpo": [*grpo, short, "objective.beta=0.5", "objective.temperature=0.8"],
        "distill": [*distill, "objective.top_k=8", "objective.sft_weight=0.2"],
        "on-policy": [*distill, short, "objective.on_policy=true"],
    }
