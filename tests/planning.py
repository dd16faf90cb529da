"""Step plans for sequences that tests write as (ids, loss mask)."""

from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.objectives.sft import Sft
from ftpipe.training.generation_options import Sampling
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example


def examples_of(sequences):
    return [Example([TokenSequence(*each)]) for each in sequences]


def sft_plan(sequences, execution):
    return plan_step(examples_of(sequences), Sft(), execution)


def completions(backend, prompts, limit, seeds=None, **sampling):
    prompts = [each if isinstance(each, Prompt) else Prompt.of(each) for each in prompts]
    return backend.generate(prompts, Sampling(limit, **sampling), seeds or [0] * len(prompts), lambda advance: None)


def greedy(backend, prompts, limit, **sampling):
    return [each.tokens for each in completions(backend, prompts, limit, **sampling)]
