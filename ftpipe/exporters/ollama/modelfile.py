"""Generates an Ollama Modelfile and its Go prompt template, escaping any text that they embed."""

import re

from ftpipe.data.chat.template import SYSTEM
from ftpipe.exporters.format import ExportInputs
from ftpipe.exporters.gguf.tokenization import served_prompt_of
from ftpipe.exporters.ollama.template_layout import (
    TOOLS,
    BuiltInRenderer,
    MessageLayout,
    ToolLayout,
    built_in_for,
    ending_of,
    layout_of,
    tool_layout_of,
)
from ftpipe.pipeline.errors import InputError

# Go's JSON has no spaces and escapes <, > and &, unlike the JSON that training saw. This walks it and undoes both.
JSON_AS_TRAINED = [
    'define "json"',
    *["$json := json .", "$from := 0", "$quoted := false", "$escaped := false"],
    "range $at := len $json",
    "$byte := index $json $at",
    *["if $escaped", "$escaped = false"],
    *["else if eq $byte 92", "$escaped = true", '$code := printf "%.6s" (slice $json $at)'],
    r'$plain := or (and (eq $code "\\u003c") "<") (and (eq $code "\\u003e") ">") (and (eq $code "\\u0026") "&")',
    # Go's templates cannot add, but they can count the bytes of two texts.
    *["if $plain", "slice $json $from $at", "$plain", "$from = len (print (slice $json 0 $at) $code)", "end"],
    *["else if eq $byte 34", "$quoted = not $quoted"],
    "else if and (not $quoted) (or (eq $byte 44) (eq $byte 58))",
    *['$to := len (print (slice $json 0 $at) ",")', "slice $json $from $to", '" "', "$from = $to"],
    *["end", "end", "slice $json $from", "end"],
]
_GREEDY = [
    "PARAMETER temperature 0",
    "# Ollama's OpenAI endpoint sets a temperature of 1 unless the request has one. To sample, remove the next line.",
    "PARAMETER top_k 1",
    "PARAMETER repeat_penalty 1",
]
_LEAST_CONTEXT = 8192
# This prints nothing. Ollama takes the text around .Thinking for the tags that set an answer's reasoning apart.
_THOUGHT_TAGS = "\n{{- range .Messages }}{{ if false }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"
_ESCAPES = {"\\": r"\\", '"': r"\x22", "\n": r"\n"}


def modelfile(gguf_name: str, trained: ExportInputs) -> str:
    served, system = served_prompt_of(trained), trained.prompt_format.system
    stops = [text for text in (served.tokenizer.decode([number]) for number in trained.stop_ids) if text.strip()]
    lines = [f"FROM ./{gguf_name}"]
    if served.renderer is None:
        lines.append('TEMPLATE "{{ .Prompt }}"')
    elif built_in := built_in_for(served):
        lines += _without_template(built_in, system)
    else:
        layout = layout_of(served)
        system = system if layout.system else None
        if system and layout.system and layout.system.is_trimmed:
            system = system.strip()
        # A Modelfile has no escapes, but Go's strings do.
        quoted = _quoted(system) if system else None
        template = _go_template(layout, tool_layout_of(served, layout), None if quoted else system)
        lines.append(f'TEMPLATE """{template}{_THOUGHT_TAGS if trained.answers.thinks else ""}"""')
        if quoted:
            lines.append(f"SYSTEM {quoted}")
        # A template can end a turn with text that is no token.
        if (ending := ending_of(served.renderer)) and not any(stop in ending for stop in stops):
            stops.append(ending)
    lines += [f"PARAMETER stop {text}" for text in map(_quoted, stops) if text]
    lines += [*_GREEDY, f"PARAMETER num_ctx {context_tokens(trained)}"]
    return "\n".join(lines) + "\n"


def context_tokens(trained: ExportInputs) -> int:
    """Return a context with room for a prompt twice as long as the longest row, and an answer to it."""
    # Ollama drops the start of a longer prompt without a word, and reserves memory for the whole context.
    needed = 2 * trained.prompt_format.longest + trained.most_new_tokens
    return trained.base.within_context(max(1 << needed.bit_length(), _LEAST_CONTEXT))


def _without_template(built_in: BuiltInRenderer, system: str | None) -> list[str]:
    lines = [f"RENDERER {built_in.renderer}", f"PARSER {built_in.parser}"]
    if not system:
        return lines
    if not (quoted := _quoted(system.strip())):
        raise InputError(
            "A Modelfile for this family cannot hold data.system, which has three quote marks in a row, one at an "
            "end, or an invisible character. Take those out, or use export.formats=[gguf] with llama.cpp."
        )
    return [*lines, f"SYSTEM {quoted}"]


def _go_template(layout: MessageLayout, tools: ToolLayout | None, default_system: str | None) -> str:
    place = layout.system
    opening, in_last_question = _literal(layout.opening), []
    if place and place.is_late:
        in_last_question = ["if and $last $system", "$system", *_literal(place.after), "end"]
    elif place:
        opening = ["if $system", *_literal(place.before), "$system", *_literal(place.after), "else", *opening, "end"]
    if tools:
        opening = ["if .Tools", *_opening_with_tools(tools), "else", *opening, "end"]
    actions = [
        f"$system := or .System {_go_string(default_system)}" if default_system else "$system := .System",
        *opening,
        "range $i, $message := .Messages",
        "$last := eq (len (slice $.Messages $i)) 1",
        *['if eq .Role "user"', *in_last_question, ".Content"],
        *["if $last", *_literal(layout.cue), "else", *_literal(layout.before_answer), "end"],
        *(_calls_and_results(tools) if tools else []),
        # An answer at the very end is left open, to be continued.
        *['else if eq .Role "assistant"', ".Content", "if not $last", *_literal(layout.after_answer), "end"],
        "end",
        "end",
    ]
    return _template_of([*(JSON_AS_TRAINED if tools else []), *actions])


def _quoted(text: str) -> str | None:
    """Quote a Modelfile value, or return None if Ollama's parser would cut it short or drop a character."""
    if '"""' in f'"{text}"' or not all(c.isprintable() or c in "\n\t" for c in text):
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _opening_with_tools(tools: ToolLayout) -> list[str]:
    def opening(pieces: list[str]) -> list[str]:
        special = {SYSTEM: ["$system"], TOOLS: _listing(tools)}
        return [action for piece in pieces for action in special.get(piece) or _literal(piece)]

    if tools.opening_with_system is None:
        return opening(tools.opening)
    return ["if $system", *opening(tools.opening_with_system), "else", *opening(tools.opening), "end"]


def _calls_and_results(tools: ToolLayout) -> list[str]:
    """Return the Go template's branches for an assistant turn with tool calls, and for a tool's result."""
    # Ollama finds the calls in an answer by the first plain text in this branch.
    tag = tools.before_calls.partition("{")[0].strip()
    return [
        "else if .ToolCalls",
        *([f"if false }}}}{tag}{{{{ end"] if re.fullmatch(r"[\w<>|\[\]]+", tag) else []),
        *["if .Content", ".Content", *_literal(tools.after_text), "else", *_literal(tools.before_calls), "end"],
        *["range $number, $call := .ToolCalls", "if $number", *_literal(tools.between_calls), "end"],
        *[".Function.Name", *_literal(tools.before_arguments), 'template "json" .Function.Arguments', "end"],
        *_literal(tools.after_calls),
        *['else if eq .Role "tool"', ".Content", "if $last", *_literal(tools.cue)],
        *['else if eq (index (slice $.Messages $i) 1).Role "tool"', *_literal(tools.between_results)],
        *["else", *_literal(tools.after_results), "end"],
    ]


def _listing(tools: ToolLayout) -> list[str]:
    """Return Go template actions that list the tools as JSON, with the keys in OpenAI's order and not Go's."""

    def entry(before: str, value: str) -> list[str]:
        return [*_literal(before), f'template "json" .Function.{value}']

    return [
        *["range $number, $tool := .Tools", "if $number", *_literal(tools.between_tools), "end"],
        *entry('{"type": "function", "function": {"name": ', "Name"),
        *entry(', "description": ', "Description"),
        *entry(', "parameters": {"type": ', "Parameters.Type"),
        *entry(', "properties": ', "Parameters.Properties"),
        *['if ne (json .Function.Parameters.Required) "null"', *entry(', "required": ', "Parameters.Required"), "end"],
        *[*_literal("}}}"), "end"],
    ]


def _template_of(actions: list[str]) -> str:
    """Join actions into a Go template, indented by their nesting."""
    lines, depth = [], 0
    for action in actions:
        if action.startswith(("else", "end")):
            depth -= 1
        lines.append("  " * depth + "{{- " + action + " }}")
        if action.startswith(("if ", "else", "range ", "define ")) and not action.endswith("{{ end"):
            depth += 1
    return "\n".join(lines)


def _literal(text: str) -> list[str]:
    return [_go_string(text)] if text else []


def _go_string(text: str) -> str:
    return '"' + "".join(_ESCAPES.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'
