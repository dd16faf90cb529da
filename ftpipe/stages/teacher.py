"""Checking, before any weights are downloaded, that a teacher can teach this student."""

from typing import Any

from ftpipe.backends.support import check_base
from ftpipe.data.tokenizer import add_special_tokens, load_tokenizer
from ftpipe.methods.settings import FROZEN
from ftpipe.pipeline.errors import InputError
from ftpipe.runs.context import Context, as_the_teachers
from ftpipe.training.needs import Teacher
from ftpipe.training.objective import (
    need_of,
)


def check_teacher(context: Context) -> None:
    if not need_of(context.config.objective.build(), Teacher):
        return
    if not (teacher := context.teacher):
        raise InputError("objective=distill needs a teacher. Add objective.teacher= with a Hub id, a folder or a run.")
    try:
        teacher.refuse_pickled()
        check_base(teacher, context.device.type, FROZEN, context.config.engine)
    except InputError as error:
        raise as_the_teachers(error) from None
    added, trusted = context.config.model.special_tokens or [], context.config.model.trust_remote_code

    def compare() -> dict[str, Any]:
        own, other = (load_tokenizer(each, trusted) for each in (context.model, teacher))
        add_special_tokens(own, added)
        # The teacher may have more added tokens, as a chat model has beside its base.
        differing = own.get_vocab().items() - other.get_vocab().items()
        further = other.get_vocab().keys() - own.get_vocab().keys() - other.get_added_vocab().keys()
        return {"token": min(differing, key=lambda each: each[1])[0] if differing else min(further, default=None)}

    question = ["same tokens", context.model.tokenizer_digest, teacher.tokenizer_digest, added]
    if (token := context.store.memoize(question, compare, lambda _: True)["token"]) is not None:
        name = context.config.objective.teacher
        raise InputError(
            f"objective.teacher={name} has another tokenizer than the student (they differ in {token!r}), so its "
            "probabilities are for other tokens. Let it write the answers, and train on those:\n"
            f"  ftpipe predict {name} data.path=PROMPTS --out taught.jsonl\n"
            f"  ftpipe model.name={context.config.model.name} data.path=taught.jsonl"
        )


def check_teachers_length(context: Context, longest: int) -> None:
    limit = context.teacher and context.teacher.context_length
    if limit and min(longest, context.model.context_length or longest) > limit:
        raise InputError(
            f"A sequence can have {longest:,} tokens, but the teacher has positions for {limit:,}. "
            "Lower data.max_length."
        )
