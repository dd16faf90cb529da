"""The actions with which a Go template writes tools, calls and results."""

import re

from ftpipe.data.chat.rendering import SYSTEM
from ftpipe.exporters.ollama.go import write
from ftpipe.exporters.ollama.tool_layout import TOOLS, ToolLayout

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


def opening_with_tools(tools: ToolLayout) -> list[str]:
    def opening(pieces: list[str]) -> list[str]:
        special = {SYSTEM: ["$system"], TOOLS: _listing(tools)}
        return [action for piece in pieces for action in special.get(piece) or write(piece)]

    if tools.opening_with_system is None:
        return opening(tools.opening)
    return ["if $system", *opening(tools.opening_with_system), "else", *opening(tools.opening), "end"]


def calls_and_results(tools: ToolLayout) -> list[str]:
    """Return the branches for a turn with calls and for a result."""
    # Ollama finds the calls in an answer by the first plain text in this branch.
    tag = tools.before_calls.partition("{")[0].strip()
    return [
        "else if .ToolCalls",
        *([f"if false }}}}{tag}{{{{ end"] if re.fullmatch(r"[\w<>|\[\]]+", tag) else []),
        *["if .Content", ".Content", *write(tools.after_text), "else", *write(tools.before_calls), "end"],
        *["range $number, $call := .ToolCalls", "if $number", *write(tools.between_calls), "end"],
        *[".Function.Name", *write(tools.before_arguments), 'template "json" .Function.Arguments', "end"],
        *write(tools.after_calls),
        *['else if eq .Role "tool"', ".Content", "if $last", *write(tools.cue)],
        *['else if eq (index (slice $.Messages $i) 1).Role "tool"', *write(tools.between_results)],
        *["else", *write(tools.after_results), "end"],
    ]


def _listing(tools: ToolLayout) -> list[str]:
    """Write each tool with its keys in the usual order, which is not Go's."""

    def entry(before: str, value: str) -> list[str]:
        return [*write(before), f'template "json" .Function.{value}']

    return [
        *["range $number, $tool := .Tools", "if $number", *write(tools.between_tools), "end"],
        *entry('{"type": "function", "function": {"name": ', "Name"),
        *entry(', "description": ', "Description"),
        *entry(', "parameters": {"type": ', "Parameters.Type"),
        *entry(', "properties": ', "Parameters.Properties"),
        *['if ne (json .Function.Parameters.Required) "null"', *entry(', "required": ', "Parameters.Required"), "end"],
        *[*write("}}}"), "end"],
    ]
