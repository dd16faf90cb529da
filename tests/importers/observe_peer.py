"""Train configs with an installed Axolotl, LLaMA-Factory or TRL, and record what it trains.

    python observe_peer.py PEER NAME...

It runs under the peer's own Python, in a folder that holds NAME.yaml, and writes NAME.json. `peer_cases.py` calls it.
"""

import json
import os
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest import mock

import yaml

IGNORED = -100


def run_axolotl(name):
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets, load_preference_datasets
    from axolotl.train import setup_model_and_trainer

    config = load_cfg(f"{name}.yaml", output_dir=f"out/{name}", dataset_num_proc=1, dataloader_num_workers=0)
    data = (load_preference_datasets if config.rl else load_datasets)(cfg=config)
    setup_model_and_trainer(config, data)[0].train()


def run_llama_factory(name):
    from llamafactory.train.tuner import run_exp

    own = {"output_dir": f"out/{name}", "do_train": True, "overwrite_output_dir": True, "report_to": "none"}
    run_exp(yaml.safe_load(Path(f"{name}.yaml").read_text()) | own)


def run_trl(name):
    from importlib import import_module

    script = import_module(f"trl.scripts.{name.partition('_')[0]}")
    arguments = ["--config", f"{name}.yaml", "--output_dir", f"out/{name}", "--use_cpu", "true"]
    with mock.patch.dict(os.environ):
        script.main(*script.make_parser().parse_args_and_config(arguments, fail_with_unknown_args=False))


def sequences_in(batch):
    """Return the ids and labels of each sequence in a collated batch, up to its last label."""
    ids = next(batch[key] for key in ("input_ids", "completion_input_ids") if key in batch)
    labels = batch["labels"] if "labels" in batch else ids.masked_fill(batch["completion_mask"] == 0, IGNORED)
    found = []
    for at, (row, own) in enumerate(zip(ids.tolist(), labels.tolist(), strict=True)):
        # Positions start again with each row of a packed sequence.
        positions = batch["position_ids"][at].tolist() if "position_ids" in batch else [0]
        starts = [place for place, position in enumerate(positions) if position == 0]
        found += [comparable(row[start:stop], own[start:stop]) for start, stop in pairwise([*starts, len(row)])]
    return [each for each in found if each]


def comparable(ids, labels):
    """Write a sequence as text, with `*` after each labelled id. Nothing predicts the first, or needs the last ones."""
    is_labelled = [at > 0 and label != IGNORED for at, label in enumerate(labels)]
    end = max((at for at, each in enumerate(is_labelled, 1) if each), default=0)
    return " ".join(f"{token}{'*' * each}" for token, each in zip(ids[:end], is_labelled, strict=False))


def observe(peer, name):
    """Train one config with the peer's own entry point, and return its rows, steps and optimizer."""
    from transformers import Trainer

    seen, train = {"rates": [], "labels_in_step": [], "losses": []}, Trainer.train

    def observed_train(trainer, *arguments, **options):
        rows = (sequences_in(trainer.data_collator([row])) for row in trainer.train_dataset)
        seen["sequences"] = Counter(each for row in rows for each in row)
        seen["parameters"] = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
        seen["router_loss"] = getattr(trainer, "aux_loss_enabled", False) and trainer.router_aux_loss_coef
        step = trainer.training_step

        def observed_step(model, batch, *rest):
            group, at = trainer.optimizer.param_groups[0], trainer.state.global_step
            if at == len(seen["rates"]):
                for key, start in (("rates", group["lr"]), ("labels_in_step", 0), ("losses", 0)):
                    seen[key].append(start)
            seen["optimizer"] = [*group["betas"], group["eps"], group["weight_decay"], trainer.args.max_grad_norm]
            seen["labels_in_step"][at] += sum(each.count("*") for each in sequences_in(batch))
            loss = step(model, batch, *rest)
            seen["losses"][at] = round(seen["losses"][at] + float(loss), 5)
            return loss

        trainer.training_step = observed_step
        return train(trainer, *arguments, **options)

    with mock.patch.object(Trainer, "train", observed_train):
        {"axolotl": run_axolotl, "llama_factory": run_llama_factory, "trl": run_trl}[peer](name)
    return seen


if __name__ == "__main__":
    for case in sys.argv[2:]:
        Path(f"{case}.json").write_text(json.dumps(observe(sys.argv[1], case)))
