"""The `data` settings, and the roles (prompt, answer and so on) that columns can be mapped to."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from ftpipe.models.settings import CONVERSATIONS
from ftpipe.pipeline.setting_declarations import CONTENT, RUNTIME, Condition, setting
from ftpipe.pipeline.unused_settings import not_with, only_with, with_value

# Raw text is split into chunks of this many tokens, unless data.max_length says otherwise.
CHUNK_LENGTH = 2048
_CHAT_ROLES = ("system", "tools", "documents", "template_args", "images")
# Each set of column roles that makes a whole row, with the optional roles that may come with it.
ROW_ROLES = {
    ("prompt", "answer"): ("context", "history", "reasoning", *_CHAT_ROLES),
    ("messages",): _CHAT_ROLES,
    ("chosen", "rejected"): ("prompt", "context", "history", *_CHAT_ROLES),
    ("text",): (),
    ("input_ids",): (),
}
_ROLES = (role for needed, optional in ROW_ROLES.items() for role in (*needed, *optional))
COLUMN_ROLES = (*dict.fromkeys(_ROLES), "label")
# What an item of a data.path list may hold in place of a plain path.
SOURCE_KEYS = ("path", "weight", "split", "subset", "revision", "columns")

# Facts that settings depend on. The stage that learns one passes it to `enforce_facts`.
HUB_DATASET = Condition("a Hub dataset", "on {name}, which is not on the Hub")
TEXT_FILES = Condition(
    "text files", "on Parquet, Arrow or PDF files, workbooks or images, which have their own encoding"
)
MAPPED_COLUMNS = Condition("rows with those columns", "where the data has other columns")
FILTERED_COLUMNS = Condition(
    "rows with those columns, not all empty", "where the data has no such column, or it is empty", is_per_entry=True
)
SEPARATE_EVAL_DATA = Condition("separate evaluation data", "on held-out rows, which are picked at random anyway")
EVAL_ROWS = Condition(
    "rows to evaluate on", "without rows to evaluate on", "hold some out with data.eval_rows, or give data.eval_path"
)
WHOLE_CONVERSATIONS = Condition("rows that are not pairs, ratings or bare prompts", "{rows}")
ANSWERS = Condition("rows with answers", "on prompts, which are never cut", for_values=("truncate", "shorten"))
TEMPLATE_VARIABLES = Condition(
    "a template that reads them", "where the chat template has no such variable", is_per_entry=True
)
TEMPLATE_DATE = Condition("a template that prints a date", "where no chat template prints a date")
VISION_MODEL = Condition("a vision model", "on model.name={model}, which reads text only")
IMAGES = Condition("rows with images", "where none of the rows has an image", only_warns=True)
LINUX = Condition("Linux", "here, since only on Linux do several processes tokenize", except_values=(1,))
EVALUATION = not_with("data.eval_rows", 0, fix="use data.eval_rows=1 or more", except_values=("none",))


@dataclass(frozen=True)
class DataSettings:
    path: str | list[str | dict[str, Any]] | None = setting(
        None, "A file, folder, glob or Hub dataset, or a list of them.", CONTENT
    )
    split: str | None = setting(
        None,
        "The split to train on, with an optional range: `train[:10%]`. `all` is every split.",
        CONTENT,
        describes="data.path",
    )
    subset: str | None = setting(None, "The dataset's subset (configuration).", CONTENT, describes="data.path")
    revision: str | None = setting(
        None, "A Hub dataset's branch, tag or commit.", CONTENT, describes="data.path", needs=[HUB_DATASET]
    )
    streaming: bool = setting(
        False,
        "Read rows as training reaches them, without downloading or indexing the whole dataset. Requires "
        "`train.max_steps`.",
        "prepare",
        describes="data.path",
    )
    shuffle_buffer: int = setting(
        10_000,
        "Rows in a stream's shuffle buffer.",
        "bound",
        at_least=1,
        needs=[only_with("data.streaming", True), only_with("train.shuffle", True)],
    )
    encoding: str | None = setting(
        None,
        "The text encoding of the files that are not UTF-8 and have no byte-order mark.",
        "prepare",
        describes="data.path",
        needs=[TEXT_FILES],
    )
    columns: dict[str, str] | None = setting(
        None,
        "Maps each role to a column, or to a template over columns. Unset, the mapping is detected. The roles are: "
        f"{', '.join(COLUMN_ROLES)}.",
        "prepare",
        describes="data.path",
        needs=[MAPPED_COLUMNS],
    )
    check_fields: bool = setting(
        True,
        "Refuse rows of which training would [leave out or distort a part](data.md#every-field-is-used-or-named).",
        RUNTIME,
    )
    merge_labels: bool = setting(
        True,
        "Read class labels that differ only in case, spacing or separators in their [commonest "
        "spelling](data.md#checks).",
        "tokenize",
        neutral=False,
    )
    filter: dict[str, Any] | None = setting(
        None,
        "Keep only the rows whose columns meet these conditions: `{label: true, rating: '>=4'}`.",
        "tokenize",
        describes="data.path",
        needs=[FILTERED_COLUMNS],
    )
    test_rows: Literal["hold_out", "train"] = setting(
        "hold_out",
        "What to do with the rows that a column [marks as test or validation rows](data.md#marked-test-rows): evaluate "
        "on them and never train on them, or treat them like any others.",
        "tokenize",
        neutral="train",
        describes="data.path",
    )
    eval_path: str | list[str | dict[str, Any]] | None = setting(
        None, "Evaluation data. Unset, rows of `data.path` are held out.", CONTENT, describes="data.path"
    )
    eval_split: str | None = setting(
        None,
        "The split to evaluate on. It is taken from `data.eval_path` if that is set, and otherwise from `data.path`.",
        CONTENT,
        describes="data.path",
    )
    eval_rows: int | float | None = setting(
        None,
        "How many rows to evaluate on. A number below 1 is a share of the rows, and 0 turns evaluation off. With "
        "separate evaluation data, the first rows of it are used; unset, all of them. Without, the rows are held out "
        "of the training data; unset, [about a tenth](data.md#held-out-rows) of them and at most 1,000.",
        CONTENT,
        at_least=0,
        describes="data.path",
    )
    hold_out_by: Literal["content", "position"] = setting(
        "content",
        "How held-out rows are picked. `position` is for repeating the runs of 0.1.0: it picks at most 64 rows by "
        "default, and lets their twins be trained on.",
        "bound",
        neutral="position",
        describes="data.path",
        needs=[
            only_with("data.eval_path", None),
            only_with("data.eval_split", None),
            not_with("data.eval_rows", 0, fix="use data.eval_rows=1 or more", is_strict=True),
        ],
    )
    eval_shuffle: bool = setting(
        False,
        "Pick the `data.eval_rows` rows of the evaluation data at random, instead of taking the first ones.",
        CONTENT,
        needs=[SEPARATE_EVAL_DATA],
        describes="data.path",
    )
    system: str | None = setting(
        None, "A system prompt for conversations that have none.", "tokenize", needs=[CONVERSATIONS]
    )
    template_args: dict[str, Any] | None = setting(
        None,
        "Variables for the chat template, such as `enable_thinking`. A row's own variables override these.",
        "tokenize",
        needs=[CONVERSATIONS, TEMPLATE_VARIABLES],
    )
    train_on: Literal["answers", "last", "all"] = setting(
        "answers",
        "Which tokens of a conversation get a loss: those of every answer, those of the last answer, or all.",
        "tokenize",
        neutral="answers",
        needs=[CONVERSATIONS, WHOLE_CONVERSATIONS],
    )
    labelling: Literal["generation", "turns", "marked", "pieces", "content", "appended"] = setting(
        "generation",
        "How a conversation is tokenized and labelled. The other values than `generation` repeat what [other "
        "trainers](migrating.md#other-trainers-labels) do, and `ftpipe import` sets them.",
        "tokenize",
        neutral="generation",
        needs=[replace(CONVERSATIONS, for_values=("turns", "marked", "content", "appended"))],
    )
    turn_end_tokens: list[str] | None = setting(
        None,
        "The tokens besides EOS that get a loss where they follow a message's content.",
        "tokenize",
        needs=[only_with("data.labelling", "content")],
    )
    reasoning: Literal["keep", "inline", "strip"] = setting(
        "keep",
        "What becomes of the answers' [chain of thought](labels.md#reasoning). `keep` trains it as the chat template "
        "shows it. `inline` also writes it as `<think>…</think>` where the template does not. `strip` removes it.",
        "tokenize",
        needs=[CONVERSATIONS, with_value("data.labelling", "generation", for_values=("inline",))],
    )
    control_tokens: Literal["text", "tokens"] | None = setting(
        None,
        "How to read a message that spells one of the chat template's [control tokens](labels.md#control-tokens). "
        "Unset, training refuses such a row, and a prompt to answer is read as text.",
        "tokenize",
        needs=[
            replace(CONVERSATIONS, for_values=("text",)),
            not_with("data.labelling", "marked", fix="use data.labelling=turns", for_values=("text",)),
        ],
    )
    max_length: int | None = setting(
        None,
        "The longest sequence, in tokens. Unset, it is the model's own limit, and raw text is split into chunks of "
        f"{CHUNK_LENGTH}.",
        "tokenize",
        at_least=4,
    )
    overflow: Literal["stop", "turns", "truncate", "shorten", "drop"] | None = setting(
        None,
        "What to do with a [row that is too long](labels.md#long-rows). `stop` refuses the run. `turns` keeps the "
        "whole turns that fit. `truncate` cuts the row at the limit. `shorten` cuts the longer of prompt and answer. "
        "`drop` leaves the row out. Unset, it is `turns` if `data.max_length` is set, and otherwise `stop`.",
        "tokenize",
        needs=[ANSWERS],
    )
    max_pixels: int | None = setting(
        None,
        "The largest area, in pixels, at which the model sees an [image](images.md#size). Unset: the processor's own "
        "limit.",
        "tokenize",
        needs=[VISION_MODEL, IMAGES],
        at_least=1,
    )
    images_dir: str | None = setting(
        None,
        "The folder in which the rows' relative [image paths](images.md#rows) start. Unset: the data file's folder.",
        CONTENT,
        describes="data.path",
        needs=[VISION_MODEL, IMAGES],
    )
    fetch_images: bool = setting(
        False, "Download the images that rows name by URL.", RUNTIME, needs=[VISION_MODEL], in_recipes=False
    )
    broken_rows: Literal["stop", "skip"] = setting(
        "stop", "Whether a row or a file that cannot be read stops the run, or is skipped and counted.", "tokenize"
    )
    template_date: str = setting(
        "2026-01-01", "The date given to a chat template that prints today's date.", "tokenize", needs=[TEMPLATE_DATE]
    )
    workers: int | None = setting(
        None,
        "The number of processes that tokenize. Unset: one per core.",
        RUNTIME,
        at_least=1,
        at_most=1024,
        needs=[LINUX],
    )

    @property
    def effective_overflow(self) -> str:
        # Only a user who sets a limit has chosen to lose what exceeds it.
        return self.overflow or ("turns" if self.max_length else "stop")


def for_any_objective(columns: dict[str, str] | None) -> dict[str, str] | None:
    """Return a column mapping without its good/bad `label` column, or None if the rest is too little to train on."""
    own = {role: name for role, name in (columns or {}).items() if role != "label"}
    return own if is_whole_row(set(own)) else None


def is_whole_row(roles: set[str]) -> bool:
    return any({*needed} <= roles <= {*needed, *optional} for needed, optional in ROW_ROLES.items())
