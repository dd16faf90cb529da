"""What `ftpipe doctor` trains: its cases, and the tiny random models and made-up rows that they use."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftpipe.backends.support import FRAMEWORKS
from ftpipe.hardware.devices import DEVICES, FALLBACK, DeviceInfo
from ftpipe.hardware.selection import fastest_precision
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.library_setup import quiet_libraries, without_hub_kernels
from ftpipe.models.toy_model import write_toy_family, write_toy_model

# How far any step's loss may lie from the CPU's in fp32, relative to it.
_LIMITS = {"fp32": 1e-3, "fp16": 5e-3, "bf16": 2e-2}
# Where a device's 4-bit format is not the CPU's, the two start from different weights.
_LIMIT_ACROSS_FORMATS = 0.05
# A letter is a token. This is past the whole numbers that bf16 holds, and past the tiles of attention kernels.
_LONG_ROW = 1100
_EXPORTS = "until=export", "export.formats=[adapter,merged]"
_GRPO = "objective=grpo", "objective.rewards=['FOLDER/rewards.py:spread']", "objective.samples=4"
_REWARD = "def spread(completions, **_):\n    return [sum(each.encode()) % 7 for each in completions]\n"
_FAMILIES: dict[str, dict[str, Any]] = {
    # Every expert is active, since rounding would send some tokens to other experts than on the CPU.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
    },
    "mistral": {"sliding_window": 24},
}


@dataclass(frozen=True)
class Case:
    name: str
    limit: float
    # FOLDER stands for the place of the inputs.
    settings: tuple[str, ...]
    # What only the device's run sets, and all that the CPU's does.
    on_the_device: tuple[str, ...]
    on_the_cpu: tuple[str, ...]


def cases_for(kind: str, found: DeviceInfo) -> list[Case]:
    device, usual = DEVICES[kind], fastest_precision(found, DeviceSettings())

    def case(name: str, *settings: str, precision: str = usual, only_here: tuple[str, ...] = ()) -> Case:
        # The default scale would spend these few steps on finding its level.
        scale = ["train.loss_scale=128"] if precision == "fp16" else []
        return Case(name, _LIMITS[precision], settings, (f"device.precision={precision}", *scale, *only_here), settings)

    # A CPU without bf16 instructions emulates them, and a card does not.
    precisions = [name for name in device.precisions if name != "bf16" or found.has_bf16 or not found.count]
    cases = [case(f"LoRA in {name}", precision=name) for name in precisions]
    long_row = "data.path='FOLDER/long.jsonl'", "train.batch_size=1"
    cases.append(case(f"{_LONG_ROW:,} tokens, exports", *long_row, only_here=_EXPORTS))
    # Devices' quantizers round differently, by about as much as bf16 does.
    four_bits = replace(case("QLoRA", "method=qlora"), limit=_LIMITS["bf16"])
    if device.four_bit_format != DEVICES[FALLBACK].four_bit_format:
        four_bits = replace(four_bits, limit=_LIMIT_ACROSS_FORMATS, on_the_cpu=())
    cases += [
        four_bits,
        case("full, checkpointed", "method=full", only_here=("device.gradient_checkpointing=true",)),
        case("DPO", "objective=dpo", "data.path='FOLDER/pairs.jsonl'", "train.lr=1e-4"),
        # In fp32 a seed draws the CPU's samples.
        case("GRPO, generating", *_GRPO, "objective.max_new_tokens=4", "train.max_steps=2", precision="fp32"),
        case("sliding window", "model.name='FOLDER/mistral'"),
    ]
    # MLX trains a list of dense families only.
    if not FRAMEWORKS[device.framework].model_check:
        cases.append(case("mixture of experts", "model.name='FOLDER/qwen3_moe'"))
        cases.append(case("hybrid", "model.name='FOLDER/qwen3_5_text'"))
    if "paged_adamw_8bit" in device.optimizers:
        cases.append(case("8-bit optimizer", "method=full", only_here=("train.optimizer=paged_adamw_8bit",)))
    if device.needs_static_shapes:
        cases.append(case("compiled", only_here=("device.compile=true",)))
    return cases


def write_inputs(folder: Path) -> list[str]:
    """Write the models and rows, and return the settings that all cases begin with."""
    write_toy_model(folder / "llama")
    with quiet_libraries(verbose=False), without_hub_kernels():
        import torch

        torch.manual_seed(0)
        for family, sizes in _FAMILIES.items():
            write_toy_family(folder / family, family, sizes)
    # The rows share a beginning, and are equally long, so that static shapes compile once for them.
    asked = {f"Count on from {first}.": " ".join(map(str, range(first + 1, first + 7))) for first in range(10, 22)}
    rows = {
        "rows": [{"question": question, "answer": answer} for question, answer in asked.items()],
        "pairs": [{"prompt": each, "chosen": answer, "rejected": answer[::-1]} for each, answer in asked.items()],
        "long": [{"text": " ".join(map(str, range(_LONG_ROW)))[:_LONG_ROW]}],
    }
    for name, own in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own), encoding="utf-8")
    (folder / "rewards.py").write_text(_REWARD, encoding="utf-8")
    settings = "data.eval_rows=0 train.max_steps=3 train.batch_size=4 train.lr=1e-3 until=train log_level=error"
    return ["model.name='FOLDER/llama'", "data.path='FOLDER/rows.jsonl'", *settings.split()]
