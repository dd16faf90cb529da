"""The `model` settings."""

from dataclasses import dataclass
from typing import Any

from ftpipe.pipeline.setting_declarations import CONTENT, Condition, setting

HUB_MODEL = Condition("a Hub model", "on {model}")
CONVERSATIONS = Condition(
    "conversations", "on raw text, which has no turns", "use rows with a prompt and an answer (see data.columns)"
)


@dataclass(frozen=True)
class ModelSettings:
    name: str = setting(
        "",
        "A Hub id, a folder that holds a transformers model, or a run to [start from](continuing.md#chaining).",
        CONTENT,
        excludes="model.recipe",
    )
    recipe: str | dict[str, Any] | None = setting(
        None,
        "A recipe to [run first](continuing.md#chains-of-recipes), whose result is the base model. Give its name, its "
        "path or its settings.",
        CONTENT,
        excludes="model.name",
    )
    revision: str | None = setting(
        None,
        "A Hub branch, tag or commit. A branch is resolved to a commit once, and the cache remembers that commit.",
        CONTENT,
        describes="model.name",
        needs=[HUB_MODEL],
    )
    chat_template: str | None = setting(
        None,
        "A [template](labels.md#base-models) in place of the model's own: `chatml`, `alpaca`, `stanford_alpaca`, "
        "`plain`, a Jinja file, or the Jinja text itself.",
        CONTENT,
        describes="model.name",
        needs=[CONVERSATIONS],
    )
    special_tokens: list[str] | None = setting(
        None, "Tokens to add to the tokenizer. Their embedding rows are trained.", "tokenize"
    )
    added_tokens: list[str] | None = setting(
        None, "The same for ordinary tokens, which stay in decoded text. They are added first.", "tokenize"
    )
    token_roles: dict[str, str] | None = setting(
        None,
        "Gives the tokenizer another `bos_token`, `eos_token`, `pad_token` or `unk_token`: `{eos_token: '</s>'}`. "
        "A token that it lacks is added.",
        "tokenize",
    )
    trust_remote_code: bool = setting(
        False,
        "Run Python code that comes with the model.",
        "tokenize",
        "train",
        describes="model.name",
        in_recipes=False,
    )

    @property
    def own_tokens(self) -> list[str]:
        return [*(self.added_tokens or []), *(self.special_tokens or [])]
