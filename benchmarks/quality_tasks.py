"""The tasks of the quality benchmark, drawn from public data. Rows are short, so that a CPU can sweep each task."""

import csv
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from benchmarks.measuring import chat_row, read_gsm8k

Row = dict[str, Any]
# The training rows and the test rows, in a shape that both ftpipe and TRL read.
Splits = tuple[list[Row], list[Row]]
SUM_TOKENS = 12


@dataclass(frozen=True)
class Task:
    rows: Callable[[Path], Splits]
    # `exact`: the share of greedy answers that equal the row's. `number`: the share that end in the row's number.
    figure: Literal["exact", "number", "loss", "dpo loss"]
    # Whether the task was looked at while ftpipe's rules were chosen.
    derives_rules: bool
    size: str = "135M"
    objective: str = "sft"
    rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3)
    # What a user must say to define the task.
    settings: tuple[str, ...] = ()
    # TRL's defaults train all weights, which takes 16 bytes for each.
    fits_trl: bool = True

    @property
    def model(self) -> str:
        return f"HuggingFaceTB/SmolLM2-{self.size}-Instruct"

    @property
    def is_scored(self) -> bool:
        return self.figure in ("exact", "number")


def _shuffled(rows: list[Any]) -> list[Any]:
    return random.Random(0).sample(rows, len(rows))


def _split(rows: list[Row], train: int, test: int) -> Splits:
    """Draw the rows at random, each prompt once."""
    unique = _shuffled(list({json.dumps(row.get("prompt", row)).lower(): row for row in rows}.values()))
    assert len(unique) >= train + test, f"The data has only {len(unique)} such rows."
    return unique[test : test + train], unique[:test]


def _intents(folder: Path, *, labels: int, train: int, test: int) -> Splits:
    def read(split: str) -> list[dict[str, str]]:
        with (folder / f"banking77_{split}.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    tickets = read("train")
    chosen = random.Random(labels).sample(sorted({row["category"] for row in tickets}), labels)
    trained = _shuffled([row for row in tickets if row["category"] in chosen])[:train]
    seen = {row["text"].strip().lower() for row in trained}
    unseen = [row for row in read("test") if row["category"] in chosen and row["text"].strip().lower() not in seen]
    return (
        [chat_row(row["text"].strip(), row["category"]) for row in trained],
        [chat_row(row["text"].strip(), row["category"]) for row in _shuffled(unseen)[:test]],
    )


def _maths(folder: Path) -> Splits:
    short = [row for row in read_gsm8k(folder, "train") if len(row["question"] + row["answer"]) <= 320]
    return _split([chat_row(row["question"], row["answer"]) for row in short], 100, 80)


def _chat(folder: Path) -> Splits:
    rows = json.loads((folder / "alpaca_en_demo.json").read_text())
    pairs = [(f"{row['instruction']}\n\n{row['input']}".strip(), row["output"]) for row in rows]
    return _split([chat_row(*pair) for pair in pairs if len("".join(pair)) <= 600], 160, 120)


def _text(folder: Path) -> Splits:
    documents = [json.loads(line)["text"] for line in (folder / "c4_demo.jsonl").read_text().splitlines()]
    return _split([{"text": _first_words(each, 75)} for each in documents], 100, 80)


def _first_words(text: str, how_many: int) -> str:
    return " ".join(text.split(" ")[:how_many]).strip()


def _messages(turns: list[dict[str, str]]) -> list[dict[str, str]]:
    roles = {"human": "user", "gpt": "assistant"}
    return [{"role": roles.get(turn["from"], turn["from"]), "content": turn["value"]} for turn in turns]


def _tool_calls(folder: Path) -> Splits:
    """Cut each conversation at its first call. A third of the training rows have tools and rightly call none."""
    calls, replies = [], []
    for row in json.loads((folder / "glaive_toolcall_en_demo.json").read_text()):
        turns, senders = row["conversations"], [turn["from"] for turn in row["conversations"]]
        tools = [{"type": "function", "function": each} for each in json.loads(row["tools"])]
        if "function_call" in senders:
            at = senders.index("function_call")
            call = {"type": "function", "function": json.loads(turns[at]["value"])}
            answer = {"role": "assistant", "content": "", "tool_calls": [call]}
            calls.append({"prompt": _messages(turns[:at]), "completion": [answer], "tools": tools})
        elif tools:
            replies.append({"prompt": _messages(turns[:1]), "completion": _messages(turns[1:2]), "tools": tools})
    train, test = _split(calls, 68, 40)
    return _shuffled(train + replies[:32]), test


def _preferences(folder: Path) -> Splits:
    """Take the pairs with the shortest prompts, and the first words of their answers."""
    pairs = []
    for row in json.loads((folder / "dpo_en_demo.json").read_text()):
        sides = {side: _first_words(row[side]["value"], 25) for side in ("chosen", "rejected")}
        if sides["chosen"] != sides["rejected"]:
            answers = {side: [{"role": "assistant", "content": text}] for side, text in sides.items()}
            pairs.append({"prompt": _messages(row["conversations"]), **answers})
    return _split(sorted(pairs, key=lambda pair: len(str(pair["prompt"])))[:175], 100, 70)


def _sums(folder: Path) -> Splits:
    """Take the small calculations that GSM8K's solutions spell out, such as `<<12+7=19>>`."""
    solutions = " ".join(row["answer"] for row in read_gsm8k(folder, "train"))
    found = re.findall(r"<<(\d\d?)([-+*])(\d\d?)=(\d\d?)>>", solutions)
    return _split([chat_row(f"What is {a} {sign} {b}?", result) for a, sign, b, result in found], 100, 120)


_FIVE_INTENTS = partial(_intents, labels=5, train=100, test=150)
_GRPO = ("objective.rewards=[number]", f"objective.max_new_tokens={SUM_TOKENS}")
TASKS = {
    "5 intents": Task(_FIVE_INTENTS, "exact", derives_rules=True),
    "15 intents": Task(partial(_intents, labels=15, train=300, test=240), "exact", derives_rules=True),
    "chat": Task(_chat, "loss", derives_rules=True),
    "DPO": Task(_preferences, "dpo loss", derives_rules=True, objective="dpo", rates=(3e-5, 1e-4, 3e-4)),
    "GRPO": Task(_sums, "number", derives_rules=True, objective="grpo", rates=(6e-5, 2e-4, 6e-4), settings=_GRPO),
    "77 intents": Task(partial(_intents, labels=77, train=2000, test=400), "exact", derives_rules=False),
    "maths": Task(_maths, "loss", derives_rules=True),
    "tool calls": Task(_tool_calls, "exact", derives_rules=False),
    "raw text": Task(_text, "loss", derives_rules=False),
    "5 intents, 360M": Task(_FIVE_INTENTS, "exact", derives_rules=False, size="360M"),
    "5 intents, 1.7B": Task(_FIVE_INTENTS, "exact", derives_rules=False, size="1.7B", fits_trl=False),
}
