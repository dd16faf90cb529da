"""How many planted wrong labels a run finds: 5% of 300 banking77 tickets of 15 intents, on SmolLM2-135M-Instruct."""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import ftpipe
from benchmarks.comparing import save
from benchmarks.measuring import GSM8K, write_rows
from benchmarks.training import MODEL

_INTENTS, _ROWS_OF_AN_INTENT, _WRONG_SHARE = 15, 20, 0.05


def plant(folder: Path, seed: int) -> tuple[list[dict[str, str]], dict[int, str]]:
    """Return the rows, and the true label of each one that was given another at random, by its line."""
    with (folder / "banking77_train.csv").open(newline="", encoding="utf-8") as file:
        tickets = list(csv.DictReader(file))
    draw = random.Random(seed)
    intents, rows = draw.sample(sorted({each["category"] for each in tickets}), _INTENTS), []
    for intent in intents:
        own = draw.sample([each["text"] for each in tickets if each["category"] == intent], _ROWS_OF_AN_INTENT)
        rows += [{"prompt": text, "answer": intent} for text in own]
    draw.shuffle(rows)
    truth = {}
    for at in draw.sample(range(len(rows)), round(_WRONG_SHARE * len(rows))):
        truth[at + 1] = rows[at]["answer"]
        rows[at]["answer"] = draw.choice([each for each in intents if each != truth[at + 1]])
    return rows, truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=GSM8K, help="the folder with banking77_train.csv")
    parser.add_argument("--seed", type=int, default=1, help="picks the intents, the rows and the wrong labels")
    parser.add_argument("overrides", nargs="*", help="further settings of the run")
    options = parser.parse_args()
    rows, truth = plant(options.data, options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        data = write_rows(Path(scratch, "tickets.jsonl"), rows)
        settings = [f"model.name={MODEL}", f"data.path={data}", f"cache={scratch}/cache", f"output={scratch}/run"]
        record = ftpipe.run([*settings, "until=train", *options.overrides])
        doubts = record["doubted_labels"]
        with Path(record["path"], doubts["file"]).open(newline="", encoding="utf-8-sig") as file:
            doubted = [(int(each["place"].rpartition(" ")[2]), each["preferred"]) for each in csv.DictReader(file)]
    results = []
    print(f"| Rows | Found, of {len(truth)} | With the true label preferred |\n|---|---|---|")
    for name, size in ("top 5%", len(rows) // 20), ("top 10%", len(rows) // 10), ("report", len(doubts["rows"])):
        found = [preferred == truth[line] for line, preferred in doubted[:size] if line in truth]
        results.append({"list": name, "rows": len(doubted[:size]), "found": len(found), "corrected": sum(found)})
        print(f"| {name}: {len(doubted[:size])} | {len(found)} | {sum(found)} |")
    save(f"wrong labels, seed {options.seed}", results)


if __name__ == "__main__":
    main()
