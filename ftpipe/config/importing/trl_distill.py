"""TRL's two trainers that learn from a teacher: DistillationTrainer, and the older GKDTrainer."""

from ftpipe.config.importing import grpo
from ftpipe.config.importing.files import from_here
from ftpipe.config.importing.ledger import MISSING, Keys

TEACHER = "teacher_model_name_or_path"
_OF_GKD = ("lmbda", "seq_kd", "max_new_tokens")
_TWO_LOSSES = (
    "ftpipe has the forward KL on the data's answers (lmbda: 0, beta: 0) and the reverse KL on the student's own "
    "(lmbda: 1, beta: 1), and no mixture."
)


def is_gkd(keys: Keys) -> bool:
    return any(key in keys for key in _OF_GKD)


def objective(keys: Keys) -> None:
    teacher = keys.get(TEACHER, str)
    if teacher:
        reason = "The loss covers the teacher's objective.top_k likeliest tokens (32), and the rest as one."
        keys.differs(
            TEACHER, reason, {"objective": "distill", "objective.teacher": from_here(teacher, keys.ledger.config)}
        )
    else:
        keys.cannot(TEACHER, "The config names no teacher.", {"objective.name": MISSING})
        return
    if "teacher_model_revision" in keys:
        keys.translate(
            "teacher_model_revision", {"objective.teacher_revision": str(keys.tree["teacher_model_revision"])}
        )
    default = 0.5 if is_gkd(keys) else 1
    own_share, beta = keys.number("lmbda", default), keys.number("beta", default)
    if own_share != beta or beta not in (0, 1):
        keys.cannot("lmbda beta", _TWO_LOSSES)
    else:
        keys.translate("lmbda beta", {"objective.on_policy": bool(beta)})
    if is_gkd(keys):
        _gkd(keys, is_on_policy=own_share == 1)
    else:
        keys.differs("", "The keys look like DistillationTrainer's. If the file is for GKDTrainer, add lmbda to it.")
        grpo.sampling(keys, 512)


def _gkd(keys: Keys, *, is_on_policy: bool) -> None:
    if keys.on("seq_kd") and not is_on_policy:
        keys.cannot("seq_kd", "Let the teacher write the answers with ftpipe predict, and train on those.")
    if is_on_policy:
        keys.copy_number("max_new_tokens", "objective.max_new_tokens", 128)
        # GKD's temperature leaves the loss alone, and ours would not.
        if (temperature := keys.number("temperature", 0.9)) != 1:
            reason = (
                f"Samples are drawn at 1, not at {temperature}, since objective.temperature would scale the loss too."
            )
            keys.differs("temperature", reason)
        keys.needless("temperature", "It is 1 by default.")
    else:
        keys.translate("", {"data.train_on": "last"})
        keys.needless("temperature max_new_tokens", "The student writes nothing.")
    keys.needless("seq_kd", "The teacher writes nothing.")
