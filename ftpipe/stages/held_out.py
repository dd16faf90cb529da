"""What a run measures on its held-out rows before, during and after training, and how run.json holds it."""

from typing import Any

from ftpipe.data.images import thumbnails
from ftpipe.inference.evaluation import EvalRows, Evaluation, Scoring, describe_scores, evaluate, record_scores, whose
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.policy import ObjectiveRuntime
from ftpipe.pipeline.store import Work
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.evaluation import sample_prompts
from ftpipe.training.needs import Sampler
from ftpipe.training.objective import ExampleSet, need_of
from ftpipe.training.sampling import Sampling


class HeldOut:
    """A run's held-out rows. If it has none, its evaluations are empty."""

    def __init__(self, runtime: ObjectiveRuntime, tokenized: Tokenized, scoring: Scoring | None) -> None:
        self._runtime, self._tokenized, self._scoring = runtime, tokenized, scoring
        rows = tokenized.evaluation
        self.rows = EvalRows(runtime.example_set(rows), tokenized.evaluation_key, runtime) if rows else None
        self.scorer_identity = scoring.identity if scoring else None

    def evaluate(self, model: LoadedModel) -> Evaluation:
        evaluation = evaluate(model, self.rows, self._scoring)
        if self._scoring and evaluation.is_new and not model.is_live:
            model.spec.reporter.info(f"  held-out score {evaluation.score_as_text} {whose(model)}")
        return evaluation

    def metrics(self, evaluation: Evaluation) -> dict[str, Any]:
        """Return the fields for a step's line in metrics.jsonl."""
        line: dict[str, Any] = {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        return line | ({"eval_score": evaluation.score, "eval_scorer": self.scorer_identity} if self._scoring else {})

    def sample_answers(self, model: LoadedModel, evaluation: Evaluation) -> list[dict[str, Any]]:
        """Return the first rows' prompts with the model's answers, as many as train.show_answers asks for."""
        rows, objective = self._tokenized.evaluation, self._runtime.objective
        how_many = min(self._runtime.context.config.train.show_answers, len(rows or ()))
        if self._scoring or not (rows and how_many):
            return [
                {"prompt": each.question.asked, "answer": each.reply.shown, **thumbnails(each.question.prompt.spans)}
                for each in evaluation.answers[:how_many]
            ]

        def build(_: Work) -> dict[str, Any]:
            prompts, _references, limit = sample_prompts(ExampleSet(rows, objective), how_many)
            own, answers = model.spec.prompt_format, []
            for prompt, (tokens, _log_probs) in zip(prompts, model.generate(prompts, Sampling(limit)), strict=True):
                texts = {"prompt": own.decode_question(prompt), "answer": own.decode_answer(tokens)}
                answers.append(texts | thumbnails(prompt.spans))
            return {"answers": answers}

        # The texts are cached too, so that a cached run loads no tokenizer.
        sampler = need_of(objective, Sampler)
        spec = {"answers": how_many, "limit": sampler.sampling.longest if sampler else None}
        inputs = {"rows": self._tokenized.evaluation_key, "stops": model.spec.prompt_format.stop_token_ids}
        return list(model.spec.store.get_or_build(model.task("answer", spec, inputs), build).result["answers"])

    def record(self, folder: RunWriter, before: Evaluation, after: Evaluation | None = None) -> None:
        """Write the figures from before training into run.json and, once they are known, those from after it."""
        scoring = self._scoring
        with folder.changing() as record:
            record["eval_loss"] = {
                "before": before.metrics.get("loss"),
                "after": after.metrics.get("loss") if after else None,
            }
            record.pop("eval_score", None)
            record.pop("scoring", None)
            if scoring:
                record["scoring"] = describe_scores(scoring, before)
                record["eval_score"] = {"before": before.score, "after": after.score if after else None}
                if scoring.choices:
                    record["labels"] = scoring.labels
                if after:
                    record["scoring"] = record_scores(scoring, before, after, folder.path, "held-out")
        if self.rows and after:
            folder.update(**self._runtime.objective.metrics.to_record(before.metrics, after.metrics))


def paired_answers(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the field `answers` of run.json: each sample prompt with both models' answers."""
    return [
        {"prompt": old["prompt"], "before": old["answer"], "after": new["answer"]}
        | ({"images": old["images"]} if "images" in old else {})
        for old, new in zip(before, after, strict=True)
    ]
