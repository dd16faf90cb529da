"""Pairs of tokens, and their losses as the papers write them, on a plain model that takes one sequence at a time."""

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from ftpipe.data.sequences import TokenSequence
from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.training.objective import Example

OBJECTIVES = {
    "sigmoid": ObjectiveSettings("dpo", "sigmoid", beta=0.3, sft_weight=0.0),
    "sigmoid with SFT": ObjectiveSettings("dpo", "sigmoid", beta=0.1, sft_weight=0.7),
    "orpo": ObjectiveSettings("dpo", "orpo", beta=0.5, sft_weight=1.0),
    "simpo": ObjectiveSettings("dpo", "simpo", beta=2.0, gamma=0.8, sft_weight=0.0),
}


def pairs():
    """A shared system prompt, two pairs with one question, answers that begin alike, and a pair that shares nothing."""
    random = np.random.default_rng(0)

    def tokens(size):
        return random.integers(3, 300, size)

    def side(prompt, *answer):
        ids = np.concatenate([prompt, *answer])
        return TokenSequence(ids, np.arange(len(ids)) >= len(prompt))

    system, opening = tokens(20), tokens(9)
    first, second, short = np.concatenate([system, tokens(11)]), np.concatenate([system, tokens(14)]), tokens(3)
    rows = [
        [side(first, tokens(6)), side(first, tokens(13))],
        [side(short, tokens(5)), side(short, tokens(4))],
        [side(second, opening, tokens(7)), side(second, opening, tokens(2))],
        [side(first, tokens(10)), side(first, tokens(1))],
    ]
    # Near the policy's own scores, so that no sigmoid is saturated.
    references = [[-6.0 * each.loss_mask.sum() + random.normal() for each in row] for row in rows]
    return [Example(row, reference_log_probs=np.float32(references[number])) for number, row in enumerate(rows)]


def log_probability(model, ids, labelled):
    inputs = torch.tensor(np.asarray(ids))[None]
    each = model(input_ids=inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs[0, 1:, None])[:, 0]
    return each[torch.tensor(np.asarray(labelled[1:]))].sum()


def papers_loss(model, objective, pair):
    """Rafailov et al. 2023, equation 7; Hong et al. 2024, equations 3 to 7; Meng et al. 2024, equation 6."""
    sides, reference = pair.sequences, pair.reference_log_probs
    chosen, rejected = (log_probability(model, side.ids, side.loss_mask) for side in sides)
    chosen_mean, rejected_mean = chosen / sides[0].loss_mask.sum(), rejected / sides[1].loss_mask.sum()
    if objective.loss == "sigmoid":
        loss = -logsigmoid(objective.beta * ((chosen - reference[0]) - (rejected - reference[1])))
    elif objective.loss == "simpo":
        loss = -logsigmoid(objective.beta * chosen_mean - objective.beta * rejected_mean - objective.gamma)
    else:
        odds = [mean.exp() / (1 - mean.exp()) for mean in (chosen_mean, rejected_mean)]
        loss = -objective.beta * logsigmoid(torch.log(odds[0] / odds[1]))
    return loss - objective.sft_weight * chosen_mean


def papers_answer(model, objective, pairs):
    loss = sum(papers_loss(model, objective, pair) for pair in pairs) / len(pairs)
    loss.backward()
    named = {name.removeprefix("base_model.model.").replace(".default", ""): p for name, p in model.named_parameters()}
    return loss.item(), {name: each.grad for name, each in named.items() if each.requires_grad}
