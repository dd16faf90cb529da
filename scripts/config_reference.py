"""Rewrite the files that follow from the settings: their docs, a recipe's schema, and the group files in conf/."""

import json
import textwrap
from itertools import groupby
from pathlib import Path

import yaml

from ftpipe.config import CONF, other_trainer_names
from ftpipe.config.schema import SETTINGS, describe, describe_range, literal_values, recipe_schema
from ftpipe.pipeline.setting_declarations import CONTENT, RUNTIME, Condition, Setting, shown
from ftpipe.pipeline.unused_settings import SELECTORS

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARKER = "<!-- `make docs` writes everything below this line. -->\n"
_RERUNS = {RUNTIME: "nothing", CONTENT: "by content"}


def files() -> dict[Path, str]:
    pages = {DOCS / "config.md": _settings(), DOCS / "migrating.md": _equivalents()}
    return {
        **{
            path: path.read_text(encoding="utf-8").partition(MARKER)[0] + f"{MARKER}\n{new}"
            for path, new in pages.items()
        },
        DOCS / "recipe.schema.json": json.dumps(recipe_schema()) + "\n",
        **{
            CONF / selector.partition(".")[0] / f"{choice}.yaml": _group_file(selector, choice)
            for selector in SELECTORS
            for choice in literal_values(SETTINGS[selector].type)
        },
    }


def _group_file(selector: str, choice: str) -> str:
    """Return the YAML that shows the settings which this method, device, objective or engine takes."""
    group, _, field = selector.partition(".")
    values = {key: declared.default for key, declared in SETTINGS.items()} | {selector: choice}
    lines = [
        f"# The defaults of {group}={choice}, written anew by `make docs`. Put your own in a --config-dir.",
        f"{field}: {choice}",
    ]
    for key, declared in SETTINGS.items():
        unmet = [each for each in declared.rules.needs if each.is_strict and not each.holds(values[each.subject])]
        if key.startswith(f"{group}.") and key != selector and all(each.subject != selector for each in unmet):
            comment = declared.rules.meaning
            if literal_values(declared.type):
                comment += f" Takes {describe(declared.type)}."
            comment += "".join(f" Needs {each.subject}={' or '.join(map(shown, each.allowed))}." for each in unmet)
            lines += ["", *textwrap.wrap(comment.replace("`", ""), 120, initial_indent="# ", subsequent_indent="# ")]
            line = yaml.safe_dump({key.partition(".")[2]: declared.default}).rstrip()
            # A copy of the file must not set what has no effect.
            lines.append(f"# {line}" if unmet else line)
    return "\n".join(lines) + "\n"


def _equivalents() -> str:
    def names(listed: str | None) -> str:
        return ", ".join(f"`{name}`" for name in (listed or "").split())

    parts = []
    for section, rows in other_trainer_names.EQUIVALENTS.items():
        cells = ([*map(names, (row.axolotl, row.llama_factory, row.trl, row.ours)), row.note] for row in rows)
        table = "".join(f"| {' | '.join(each)} |\n" for each in cells)
        parts.append(
            f"## {section}\n\n| Axolotl | LLaMA-Factory | TRL | ftpipe | Note |\n|---|---|---|---|---|\n{table}"
        )
    return "\n".join(parts)


def _settings() -> str:
    parts = []
    for section, settings in groupby(SETTINGS.values(), key=lambda declared: declared.key.rpartition(".")[0]):
        parts.append(f"### {section or 'Top level'}\n")
        if section and (presets := sorted(path.stem for path in (CONF / section).glob("*.yaml"))):
            parts.append(f"Presets for `{section}=`: {', '.join(f'`{name}`' for name in presets)}.\n")
        header = "| Setting | Default | Takes | Meaning | Reruns from |\n|---|---|---|---|---|\n"
        parts.append(header + "".join(map(_row, settings)))
    return "\n".join(parts)


def _requirement(condition: Condition) -> str:
    """Return one of a setting's conditions as a phrase that follows "Needs"."""
    subject = condition.subject
    if subject not in SETTINGS:
        needed = subject
    elif condition.barred:
        needed = (
            f"`{subject}`" if condition.barred == (None,) else f"`{subject}` other than {_any_of(condition.barred)}"
        )
    elif describe(SETTINGS[subject].type).startswith("a list"):
        needed = f"{_any_of(condition.allowed)} in `{subject}`"
    else:
        needed = f"`{subject}` = {_any_of(condition.allowed)}"
    return f"for {_any_of(condition.for_values)}, {needed}" if condition.for_values else needed


def _any_of(values: tuple[object, ...]) -> str:
    return " or ".join(f"`{shown(value)}`" for value in values)


def _row(declared: Setting) -> str:
    rules = declared.rules
    meaning = rules.meaning
    if rules.needs:
        meaning += f" Needs: {'; '.join(map(_requirement, rules.needs))}."
    if not rules.in_recipes:
        meaning += " Not allowed in recipes."
    default = "unset" if declared.default in (None, "", {}) else f"`{shown(declared.default)}`"
    takes = "; ".join(filter(None, [describe(declared.type), describe_range(declared)]))
    cells = [f"`{declared.key}`", default, takes, meaning, _RERUNS.get(rules.shapes[0], rules.shapes[0])]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
