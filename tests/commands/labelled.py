"""A task of three labels that a tiny model learns in a few steps, and plain transformers' answers to it."""

import csv
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEAMS = {"river": "water", "harbour": "water works", "cloud": "sky"}
SYSTEM = "Sort it."
COLUMNS = ["data.columns.prompt=Ticket text", "data.columns.answer=Team"]
TRAINING = ["data.path=train.csv", *COLUMNS, f"data.system={SYSTEM}", "data.eval_rows=12", "eval.score=auto"]
TRAINING += [
    # The tests' figures are those of a model that was trained on just these rows.
    "data.hold_out_by=position",
    "method=full",
    "train.lr=1e-2",
    "train.max_steps=80",
    "train.schedule=constant",
    "train.batch_size=6",
    "output=runs/a",
]


def ticket_rows(n):
    words = [[*TEAMS][at % 3] for at in range(n)]
    return [{"Ticket text": f"Item {at} is by the {word}", "Team": TEAMS[word]} for at, word in enumerate(words)]


def save_csv(path, rows, encoding="utf-8", **options):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path, **options):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **options))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def record_of(folder="runs/a"):
    return json.loads(Path(folder, "run.json").read_text())


class Plain:
    def __init__(self, folder, system=None):
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        self._opening = [{"role": "system", "content": system}] if system else []

    def ids(self, prompt):
        messages = [*self._opening, *([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def answer(self, prompt, limit=20):
        ids = self.ids(prompt)
        new = self.model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0, len(ids) :]
        return self.tokenizer.decode(new).removesuffix("<|im_end|>")

    @torch.no_grad()
    def log_prob(self, prompt, label):
        ids, own = self.ids(prompt), self.tokenizer.encode(f"{label}<|im_end|>")
        rows = self.model(torch.tensor([ids + own])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        return rows[range(len(own)), own].sum().item()

    def likeliest(self, prompt, labels):
        return max(labels, key=lambda label: self.log_prob(prompt, label))
