"""Pairs of tokens, and their losses as the papers write them, on a plain model that takes one sequence at a time."""

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from ftpipe.objectives.dpo import Pair
from ftpipe.objectives.settings import ObjectiveSettings

OBJECTIVES = {
    "sigmoid": ObjectiveSettings("dpo", "sigmoid", beta=0.3, sft_weight=0.0),
    "sigmoid with SFT": ObjectiveSettings("dpo", "sigmoid", beta=0.1, sft_weight=0.7),
    "orpo": ObjectiveSettings("dpo", "orpo", beta=0.5, sft_weight=1.0),
    "simpo": ObjectiveSettings("dpo", "simpo", beta=2.0, gamma=0.8, sft_weight=0.0),
}


def pairs_for(objective):
    """A shared system prompt, two pairs with one question, answers that begin alike, and a pair that shares nothing."""
    random = np.random.default_rng(0)

    def tokens(size):
        return random.integers(3, 300, size)

    def side(prompt, *answer):
        ids = np.concatenate([prompt, *answer])
        return ids, np.arange(len(ids)) >= len(prompt)

    system, opening = tokens(20), tokens(9)
    first, second, short = np.concatenate([system, tokens(11)]), np.concatenate([system, tokens(14)]), tokens(3)
    rows = [
        [side(first, tokens(6)), side(first, tokens(13))],
        [side(short, tokens(5)), side(short, tokens(4))],
        [side(second, opening, tokens(7)), side(second, opening, tokens(2))],
        [side(first, tokens(10)), side(first, tokens(1))],
    ]
    # Near the policy's own scores, so that no sigmoid is saturated.
    references = [[-6.0 * labelled.sum() + random.normal() for _, labelled in row] for row in rows]
    return [Pair(row, number, np.float32(references[number]), objective) for number, row in enumerate(rows)]


def log_probability(model, ids, labelled):
    inputs = torch.tensor(np.asarray(ids))[None]
    each = model(input_ids=inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs[0, 1:, None])[:, 0]
    return each[torch.tensor(np.asarray(labelled[1:]))].sum()


def papers_loss(model, pair):
    """Rafailov et al. 2023, equation 7; Hong et al. 2024, equations 3 to 7; Meng et al. 2024, equation 6."""
    objective = pair.objective
    chosen, rejected = (log_probability(model, *side) for side in pair)
    chosen_mean, rejected_mean = chosen / pair[0][1].sum(), rejected / pair[1][1].sum()
    if objective.loss == "sigmoid":
        loss = -logsigmoid(objective.beta * ((chosen - pair.reference[0]) - (rejected - pair.reference[1])))
    elif objective.loss == "simpo":
        loss = -logsigmoid(objective.beta * chosen_mean - objective.beta * rejected_mean - objective.gamma)
    else:
        odds = [mean.exp() / (1 - mean.exp()) for mean in (chosen_mean, rejected_mean)]
        loss = -objective.beta * logsigmoid(torch.log(odds[0] / odds[1]))
    return loss - objective.sft_weight * chosen_mean


def papers_answer(model, pairs):
    loss = sum(papers_loss(model, pair) for pair in pairs) / len(pairs)
    loss.backward()
    named = {name.removeprefix("base_model.model.").replace(".default", ""): p for name, p in model.named_parameters()}
    return loss.item(), {name: each.grad for name, each in named.items() if each.requires_grad}
