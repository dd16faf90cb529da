"""Rendering conversations with the tokenizer's own template, on a fixed date."""

import inspect
import re
import string
from copy import copy
from datetime import date
from functools import cached_property
from typing import Any

from ftpipe.data.messages import MessageDict, Tools
from ftpipe.data.rows.records import RowError
from ftpipe.pipeline.errors import InputError, first_line

Variables = dict[str, Any]

# Placeholders for a row's text, by which a template shows what it does with each part.
QUESTION, ANSWER, SYSTEM, THOUGHT = "Zq1question", "Zq2answer", "Zq3system", "Zq4thought"


def unusable_template(cause: str) -> InputError:
    return InputError(
        f"Labels cannot be derived from this chat template: {cause}. "
        "Choose another with model.chat_template=chatml or model.chat_template=FILE."
    )


class Renderer:
    def __init__(self, tokenizer: Any, today: str, variables: Variables | None = None) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "The data holds conversations, but the model has no chat template, as is usual for a base model. "
                "Add model.chat_template=chatml, or name the model's instruct version."
            )
        self._tokenizer = tokenizer
        try:
            # A model can have a second template for rows with tools.
            plain, with_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])
        except ValueError:
            raise unusable_template("the model has several templates and none is the default") from None
        self.shows_date = "strftime_now" in plain + with_tools
        clock = _stopped_clock(date.fromisoformat(today)) if self.shows_date else ""
        self._plain, self._with_tools = clock + plain, clock + with_tools
        self.variables = {name: value for name, value in (variables or {}).items() if self.reads(name)}
        # Some templates loop over the tools without asking whether there are any.
        self.no_tools: Tools = None
        asked = [{"role": "user", "content": QUESTION}]
        if not self.attempt(asked) and self.attempt(asked, []):
            self.no_tools = []

    def reads(self, variable: str) -> bool:
        return variable in self._names

    @cached_property
    def _names(self) -> set[str]:
        from jinja2 import Environment, TemplateError, nodes

        # Only transformers knows the generation tag.
        text = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self._plain + self._with_tools)
        try:
            tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(text)
        except TemplateError as error:
            raise unusable_template(first_line(error)) from None
        # A row must not reach the function's own arguments, such as chat_template.
        reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        return {each.name for each in tree.find_all(nodes.Name)} - reserved - {"messages"}

    def with_documents(self, documents: list[dict[str, Any]]) -> "Renderer":
        other = copy(self)
        other.variables = {**self.variables, "documents": documents}
        return other

    def render(self, messages: list[MessageDict], tools: Tools = None, *, prompt: bool = False) -> str:
        template = self._with_tools if tools else self._plain
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=self.no_tools if tools is None else tools,
                chat_template=template,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"the chat template fails on this conversation ({first_line(error)})") from None
        return text

    def attempt(self, messages: list[MessageDict], tools: Tools = None, *, prompt: bool = False) -> str:
        """Return the text, or none at all where the template refuses."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except RowError:
            return ""


def _stopped_clock(today: date) -> str:
    """Return a macro that shadows the template's clock. Functions cannot be passed in as template variables."""
    codes = [f"%{letter}" for letter in string.ascii_letters if letter not in "EOnst"]
    values = {code: today.strftime(code) for code in codes} | {"%-d": str(today.day), "%-m": str(today.month)}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
