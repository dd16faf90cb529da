"""A loaded model as the policy that an objective asks for samples, rewards and predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ftpipe.data.questions import Question
from ftpipe.data.sequences import TokenSequence
from ftpipe.inference.generating import generate
from ftpipe.inference.session import Session
from ftpipe.inference.teacher import taught
from ftpipe.pipeline.permutation import seed_from
from ftpipe.scorers.base import Answered
from ftpipe.training.evaluation import token_predictions
from ftpipe.training.needs import Graded, Predictions
from ftpipe.training.sampling import Completion, Prompts, Sampling


@dataclass(frozen=True)
class SessionPolicy:
    session: Session
    step: int
    # It may raise, to stop.
    check: Callable[[], None] = lambda: None
    # Gives greedy answers from the cache, where the weights are those of a checkpoint.
    answer: Callable[[Prompts, Sampling], list[Completion]] | None = None

    def sample(self, prompts: Sequence[TokenSequence], sampling: Sampling) -> list[Completion]:
        ids = [each.as_prompt() for each in prompts]
        if self.answer and not sampling.temperature:
            return self.answer(ids, sampling)
        seeds = [seed_from("sample", self.session.context.config.seed, self.step, at) for at in range(len(ids))]
        return generate(self.session, ids, sampling, seeds, lambda _: self.check())

    def grade(self, prompts: Sequence[TokenSequence], completions: Sequence[Completion]) -> list[Graded]:
        rewards, prompt_format = self.session.context.rewards, self.session.tokens
        assert rewards
        questions = {prompt: Question.of(prompt, prompt_format) for prompt in dict.fromkeys(prompts)}
        answers = [
            Answered(questions[prompt], prompt_format.parse(tokens), tokens, sum(log_probs))
            for prompt, (tokens, log_probs) in zip(prompts, completions, strict=True)
        ]
        return [
            Graded(each.question.asked, each.reply.shown, each.reply.is_cut_off, rewards.total(scores), scores)
            for each, scores in zip(answers, rewards.scores(answers), strict=True)
        ]

    def predictions(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, of_reference: bool = False
    ) -> list[Predictions]:
        retry = self.session.oom_retry
        return token_predictions(retry, sequences, temperature, lambda _: self.check(), of_reference=of_reference)

    def taught(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        return taught(self.session, sequences, self.check)
