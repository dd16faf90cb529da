"""Builds an exported model's chat template, which adds the system prompt and tools just as training did.

The added Jinja must work in both transformers and llama.cpp, and must match `Dialect.with_tools_as_text`.
"""

import re
from typing import Any

from ftpipe.data.chat.assistant_turns import ChatFormat
from ftpipe.data.chat.template import ASKED, TOOLS_AS_TEXT, Dialect, Renderer, Variables
from ftpipe.data.tokenizer import Vocabulary

_SERVERS_OWN = {"enable_thinking": True, "date_string": "01 Jan 2000", "datetime": "Jan 01 2000"}
# A request that defines this variable too does mean its values of those.
OVERRIDES = "ftpipe_overrides"
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})


def served_template(
    tokenizer: Any, today: str, system: str | None, variables: Variables, *, has_tools_as_text: bool
) -> str | dict[str, str]:
    """Return the chat template to export, with training's date, and its system prompt and variables as defaults."""
    renderer = Renderer(tokenizer, today, variables)
    defaults = renderer.variables.items()
    statements = [f"set {name} = {name} if {name} is defined else {_literal(value)}" for name, value in defaults]
    if system or has_tools_as_text:
        dialect = ChatFormat(tokenizer, Vocabulary(tokenizer), today, variables).dialect
        statements += _default_system(dialect, system) if system and dialect.has_system else []
        statements += [*_turns_as_text(dialect), *_listing_as_text(dialect)] if has_tools_as_text else []
    if renderer.no_tools is not None:
        statements.append("set tools = tools or []")
    original: str | dict[str, str] = tokenizer.chat_template
    if not (statements or renderer.clock):
        return original
    # The last tag keeps the white space with which the template itself may begin.
    prelude = "".join(f"{{%- {statement} %}}\n" for statement in statements) + renderer.clock + "{{- '' }}"
    if isinstance(original, str):
        return prelude + original
    return {name: prelude + text for name, text in original.items()}


def against_server_defaults(renderer: Renderer) -> str:
    """Return Jinja that undoes the variables which llama.cpp and Ollama define in every request, unasked."""
    asked = [ASKED.as_dict()]
    changing = [
        name
        for name, value in _SERVERS_OWN.items()
        if renderer.reads(name)
        and renderer.render(asked, prompt=True, more={name: value}) != renderer.render(asked, prompt=True)
    ]
    # No template defines `unset`. The lines that follow these then give each variable the value that training had.
    statements = [f"set {name} = {name} if {OVERRIDES} is defined else unset" for name in changing]
    return "".join(f"{{% {statement} %}}" for statement in statements) + ("{{ '' }}" if statements else "")


def system_prompts_in(template: str) -> list[str]:
    """Return the system prompts that exports have written into a template, with their escapes."""
    opening = re.escape("set messages = [{'role': 'system', 'content': ")
    as_part = re.escape("[{'type': 'text', 'text': ")
    return re.findall(rf"{opening}(?:{as_part})?'((?:[^'\\]|\\.)*)'", template)


def _default_system(dialect: Dialect, system: str) -> list[str]:
    return [
        "if not (messages | selectattr('role', 'equalto', 'system') | list)",
        f"set messages = [{_message(dialect, _literal('system'), _literal(system))}] + messages",
        "endif",
    ]


def _turns_as_text(dialect: Dialect) -> list[str]:
    """Return Jinja statements that write tool calls and results into the messages' text."""

    def add(role: str) -> str:
        return f"set ftpipe.messages = ftpipe.messages + [{_message(dialect, _literal(role), 'ftpipe.text')}]"

    results = [
        "elif each['role'] == 'tool'",
        "set follows_result = not loop.first and messages[loop.index0 - 1]['role'] == 'tool'",
        "set ftpipe.messages = ftpipe.messages[:-1] if follows_result else ftpipe.messages",
        r"set ftpipe.text = ftpipe.text + '\n' if follows_result else ''",
        rf"set ftpipe.text = ftpipe.text + '<tool_response>\n' + {_text_of('each')} + '\n</tool_response>'",
        add("user"),
    ]
    calls = [
        "elif each['tool_calls']",
        f"set ftpipe.text = {_text_of('each')}",
        "for tool_call in each['tool_calls']",
        "set given = tool_call['function']['arguments']",
        r"""set ftpipe.text = ftpipe.text + ('\n' if ftpipe.text else '') + '<tool_call>\n{"name": '""",
        """set ftpipe.text = ftpipe.text + (tool_call['function']['name'] | tojson) + ', "arguments": '""",
        r"set ftpipe.text = ftpipe.text + (given if given is string else given | tojson) + '}\n</tool_call>'",
        "endfor",
        add("assistant"),
    ]
    unchanged = "set ftpipe.messages = ftpipe.messages + [each]"
    return [
        "set ftpipe = namespace(messages=[], text='')",
        "for each in messages",
        *["if each['role'] == 'user'", unchanged],
        *([] if dialect.has_results else results),
        *([] if dialect.has_calls else calls),
        *["else", unchanged, "endif", "endfor"],
        "set messages = ftpipe.messages",
    ]


def _listing_as_text(dialect: Dialect) -> list[str]:
    """Return Jinja statements that write the tool definitions into the first message."""
    before, after = map(_literal, TOOLS_AS_TEXT.split("{}"))
    first = _text_of("messages[0]")
    in_question = [
        "elif messages[0]['role'] == 'user'",
        f"set messages = [{_message(dialect, _literal('user'), 'ftpipe.text + gap + ' + first)}] + messages[1:]",
    ]
    listing = [
        "if tools",
        f"set ftpipe.text = {before}",
        "for tool in tools",
        r"set ftpipe.text = ftpipe.text + ('' if loop.first else '\n') + (tool | tojson)",
        "endfor",
        f"set ftpipe.text = ftpipe.text + {after}",
        r"set gap = '\n\n'",
        "if messages[0]['role'] == 'system'",
        f"set messages = [{_message(dialect, _literal('system'), first + ' + gap + ftpipe.text')}] + messages[1:]",
        *([] if dialect.has_system else in_question),
        "else",
        f"set messages = [{_message(dialect, _literal('system'), 'ftpipe.text')}] + messages",
        *["endif", "set tools = none", "endif"],
    ]
    return [] if dialect.has_tools else listing


def _message(dialect: Dialect, role: str, text: str) -> str:
    content = f"[{{'type': 'text', 'text': {text}}}]" if dialect.content_as_parts else text
    return f"{{'role': {role}, 'content': {content}}}"


def _text_of(message: str) -> str:
    content = f"{message}['content']"
    return f"({content} if {content} is string else {content}[0]['text'] if {content} else '')"


def _literal(value: Any) -> str:
    """Return a value as a Jinja literal. Strings are escaped, so Jinja tags inside them are not run."""
    if isinstance(value, str):
        return f"'{value.translate(_ESCAPES)}'"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    return str(value).lower()
