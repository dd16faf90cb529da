"""The loss and the gradients of a real run's second step are TRL's for the same weights and samples."""

from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.objectives.watching import CUTS, TWO_STEPS, assert_same_step, put_weights, trl_parts
from tests.plain import plain_rows
from tests.support import chat_rows, rated_rows, tiny_model

trl = pytest.importorskip("trl")

REWARDS = """
def noise(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else sum(ids) % 7 for ids in completion_ids]

def of_odd_items(completion_ids, answer, **_):
    applies = [int(each.split()[1]) % 2 and ids[0] % 5 for ids, each in zip(completion_ids, answer)]
    return [len({*ids}) % 3 if each else None for ids, each in zip(completion_ids, applies)]

def equal_in_item_6(completion_ids, answer, **_):
    return [1 if each.startswith("Item 6") else ids[0] % 3 for ids, each in zip(completion_ids, answer)]
"""
SECOND_BATCH = chat_rows(8)[4:]


@pytest.fixture(scope="module")
def stopping_model(tmp_path_factory):
    """It ends about half of its completions within six tokens, so that they differ in length."""
    folder = tiny_model(tmp_path_factory.mktemp("stopping"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.embed_tokens.weight.data[:, 0] = 0.5
    model.lm_head.weight.data[2, 0] = 1.5
    model.save_pretrained(folder)
    return folder


def asked(rows, times=1):
    prompts = ({"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows)
    return [each for each in prompts for _ in range(times)]


def replay(trainer, seen, wrapped):
    prompts, completions = seen.samples[-1]

    def generate(prompt_ids, *_):
        assert prompt_ids == prompts
        return wrapped([each.tokens for each in completions])

    trainer._generate_single_turn, trainer.current_gradient_accumulation_steps = generate, 1
    put_weights(trainer.model, seen.weights[-1])


@pytest.mark.slow_variants
@pytest.mark.shows("objective.rewards", "objective.reward_weights", "objective.samples", "objective.temperature")
@pytest.mark.shows("objective.max_new_tokens", "objective.averaging", "objective.mask_cut_off")
@pytest.mark.parametrize(
    ("method", "rewards", "averaging", "beta", "temperature", "masks", "cut"),
    [
        ("lora", {"equal_in_item_6": 1}, "dapo", 0, 1, False, CUTS[0]),
        ("full", {"equal_in_item_6": 1}, "grpo", 0, 0.7, True, CUTS[1]),
        ("lora", {"noise": 1, "of_odd_items": -0.5}, "dr_grpo", 0.3, 1.3, False, CUTS[1]),
        ("full", {"noise": 2, "of_odd_items": 1}, "dapo", 0.3, 0.7, True, CUTS[2]),
        ("full", {"equal_in_item_6": 1}, "grpo", 0.3, 0.7, False, CUTS[3]),
    ],
)
def test_grpo(train, workspace, seen, stopping_model, method, rewards, averaging, beta, temperature, masks, cut):
    (workspace / "own.py").write_text(REWARDS)
    exec(REWARDS, functions := {})
    own = {"rewards": f"[{','.join(f'own.py:{name}' for name in rewards)}]", "reward_weights": [*rewards.values()]}
    own |= {"averaging": averaging, "beta": beta, "temperature": temperature, "mask_cut_off": masks}
    own |= {"samples": 5, "max_new_tokens": 6}
    settings = *TWO_STEPS, f"model.name={stopping_model}", f"method={method}", "train.lr=3e-3", *cut
    run = train("grpo", *settings, *(f"objective.{name}={value}" for name, value in own.items()))
    parts, common = trl_parts(stopping_model, method)
    theirs = {"loss_type": averaging, "beta": beta, "temperature": temperature, "mask_truncated_completions": masks}
    theirs |= {"num_generations": 5, "max_completion_length": 6, "per_device_train_batch_size": 20}
    trainer = trl.GRPOTrainer(
        args=trl.GRPOConfig(reward_weights=[*map(float, rewards.values())], **theirs, **common),
        reward_funcs=[functions[name] for name in rewards],
        train_dataset=Dataset.from_list(asked(SECOND_BATCH)),
        **parts,
    )
    replay(trainer, seen, lambda completions: (completions, None, None))
    batch = trainer._generate_and_score_completions(asked(SECOND_BATCH, 5))
    assert_same_step(run, seen, trainer.compute_loss(trainer.model, batch), trainer.model)
    line, logged = run.metrics[-1], {name: values[-1] for name, values in trainer._metrics["train"].items()}
    assert 0 < line["cut_off"] < 1 and (line["unrewarded"] > 0) == ("noise" in rewards)
    names = {"completion_length": "completions/mean_length", "cut_off": "completions/clipped_ratio"}
    names |= {f"rewards/{name}": f"rewards/{name}/mean" for name in rewards} | ({"kl": "kl"} if beta else {})
    assert {name: line[name] for name in names} == pytest.approx({a: logged[b] for a, b in names.items()}, rel=1e-3)
    assert masks or line["entropy"] == pytest.approx(logged["entropy"], rel=0.15)


def tokenized(folder, rows):
    """Return each row's prompt and answer as tokens, by plain transformers."""
    plain = plain_rows(AutoTokenizer.from_pretrained(folder), rows)
    answers = [[each for each in labels if each != -100] for _, labels in plain]
    return [(ids[: labels.index(answer[0])], answer) for (ids, labels), answer in zip(plain, answers, strict=True)]


@pytest.mark.slow_variants
@pytest.mark.shows("objective.desirable_weight", "objective.undesirable_weight")
@pytest.mark.parametrize(
    ("method", "weights", "cut"),
    [("lora", None, CUTS[0]), ("full", (1.5, 0.25), CUTS[1]), ("full", None, CUTS[2]), ("lora", (2.0, 0.1), CUTS[3])],
)
def test_kto(train, seen, model_folder, method, weights, cut):
    own = [f"objective.desirable_weight={weights[0]}", f"objective.undesirable_weight={weights[1]}"] if weights else []
    run = train("kto", *TWO_STEPS, f"method={method}", "train.lr=3e-3", "objective.beta=0.2", *own, *cut)
    rows = rated_rows(8)
    tokens = tokenized(model_folder, [{"question": row["prompt"], "answer": row["completion"]} for row in rows])
    # Nine of the file's 14 are good.
    good, bad = weights or (14 / 18, 14 / 10)
    parts, common = trl_parts(model_folder, method)
    config = trl.KTOConfig(beta=0.2, desirable_weight=good, undesirable_weight=bad, **common)
    trainer = trl.KTOTrainer(args=config, train_dataset=Dataset.from_list(rows), **parts)
    put_weights(trainer.model, seen.weights[-1])
    keys = "prompt_ids", "completion_ids", "KL_completion_ids", "label"
    examples = [dict(zip(keys, (*tokens[at], tokens[at - 1][1], rows[at]["label"]), strict=True)) for at in range(4, 8)]
    assert_same_step(run, seen, trainer.compute_loss(trainer.model, trainer.data_collator(examples)), trainer.model)
    assert run.metrics[-1]["kl"] == pytest.approx(trainer._metrics["train"]["kl"][-1], rel=1e-3)
    # Where bad rows weigh much, the mismatched answers get less likely, and the baseline stops at 0.
    assert (run.metrics[-1]["kl"] > 0.01) == bool(weights) and run.metrics[0]["kl"] == pytest.approx(0, abs=1e-4)


@pytest.mark.slow_variants
@pytest.mark.shows("objective.teacher", "objective.on_policy")
@pytest.mark.parametrize(
    ("method", "on_policy", "temperature", "cut"),
    [
        ("lora", True, 1, CUTS[0]),
        ("full", True, 0.7, CUTS[1]),
        ("full", False, 2, CUTS[2]),
        ("lora", False, 1, CUTS[3]),
    ],
)
def test_distillation_over_the_whole_vocabulary(train, seen, model_folder, method, on_policy, temperature, cut):
    own = "objective.top_k=1000", "objective.sft_weight=", f"objective.temperature={temperature}", f"method={method}"
    run = train("on-policy" if on_policy else "distill", *TWO_STEPS, *own, *cut)
    parts, common = trl_parts(model_folder, method)
    theirs = {"beta": float(on_policy), "temperature": temperature, "per_device_train_batch_size": 4}
    trainer = trl.DistillationTrainer(
        args=trl.DistillationConfig(**theirs, **common),
        teacher_model=AutoModelForCausalLM.from_pretrained("teacher"),
        train_dataset=Dataset.from_list(asked(SECOND_BATCH)),
        **parts,
    )
    if not on_policy:
        prompts, answers = zip(*tokenized(model_folder, SECOND_BATCH), strict=True)
        seen.samples.append((list(prompts), [SimpleNamespace(tokens=each) for each in answers]))
    replay(trainer, seen, lambda completions: completions)
    batch = trainer._generate_and_score_completions(asked(SECOND_BATCH))
    assert_same_step(run, seen, trainer.compute_loss(trainer.model, batch), trainer.model)


@pytest.mark.shows("objective.top_k")
@pytest.mark.parametrize(("method", "cut"), [("lora", CUTS[0]), ("full", CUTS[1])])
def test_distillation_from_the_top_k_with_one_bucket_for_the_rest(train, seen, tmp_path, method, cut):
    from peft import get_peft_model
    from trl.experimental.server_distillation.server_distillation_trainer import _add_tail_bucket, _jsd_divergence

    # Its logits are capped and its head is tied. The teacher's head has rows that the student's lacks.
    folder = tiny_model(tmp_path / "capped", "gemma2", head_dim=8, final_logit_softcapping=2.0)
    teacher = tiny_model(tmp_path / "padded", vocab_size=448, initializer_range=0.3)
    run = train("distill", *TWO_STEPS, f"model.name={folder}", f"objective.teacher={teacher}", f"method={method}", *cut)
    (parts, _), teacher = trl_parts(folder, method), AutoModelForCausalLM.from_pretrained(teacher)
    model = get_peft_model(parts["model"], parts["peft_config"]) if method == "lora" else parts["model"]
    put_weights(model, seen.weights[-1])
    losses, unknown = [], 0
    for prompt, answer in tokenized(folder, SECOND_BATCH):
        ids = torch.tensor([prompt + answer])
        own, other = (each(input_ids=ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for each in (model, teacher))
        for student, top, label in zip(own, zip(*other.detach().topk(8), strict=True), answer, strict=True):
            known = top[1] < len(student)
            sides = [_add_tail_bucket(each, known[known]) for each in (student[top[1][known]], top[0][known])]
            losses.append(_jsd_divergence(sides[0][0], sides[1][0], 0.0, sides[0][1]).sum() - 0.2 * student[label])
            unknown += int((~known).sum())
    assert unknown
    assert_same_step(run, seen, torch.stack(losses).mean(), model)
