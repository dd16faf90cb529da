"""A Modelfile's text. Whatever comes from the user or the model stays text, for Ollama's parser and for Go's."""

from ftpipe.exporters.gguf.prompting import Prompting
from ftpipe.exporters.ollama.built_in import BuiltIn, built_in_for
from ftpipe.exporters.ollama.go import go_string, template_of, write
from ftpipe.exporters.ollama.go_tools import JSON_AS_TRAINED, calls_and_results, opening_with_tools
from ftpipe.exporters.ollama.layout import Layout, ending_of, layout_of
from ftpipe.exporters.ollama.tool_layout import ToolLayout, tool_layout_of
from ftpipe.pipeline.errors import InputError


def modelfile(gguf_name: str, prompting: Prompting, system: str | None, stop_ids: list[int]) -> str:
    stops = [text for text in (prompting.tokenizer.decode([number]) for number in stop_ids) if text.strip()]
    lines = [f"FROM ./{gguf_name}"]
    if prompting.renderer is None:
        lines.append('TEMPLATE "{{ .Prompt }}"')
    elif built_in := built_in_for(prompting):
        lines += _without_template(built_in, system)
    else:
        layout = layout_of(prompting)
        system = system if layout.system else None
        if system and layout.system and layout.system.is_trimmed:
            system = system.strip()
        # A Modelfile has no escapes, but Go's strings do.
        quoted = _quoted(system) if system else None
        lines.append(
            f'TEMPLATE """{_go_template(layout, tool_layout_of(prompting, layout), None if quoted else system)}"""'
        )
        if quoted:
            lines.append(f"SYSTEM {quoted}")
        # A template can end a turn with text that is no token.
        if (ending := ending_of(prompting.renderer)) and not any(stop in ending for stop in stops):
            stops.append(ending)
    lines += [f"PARAMETER stop {text}" for text in map(_quoted, stops) if text]
    return "\n".join(lines) + "\n"


def _without_template(built_in: BuiltIn, system: str | None) -> list[str]:
    lines = [f"RENDERER {built_in.renderer}", f"PARSER {built_in.parser}"]
    if not system:
        return lines
    if not (quoted := _quoted(system.strip())):
        raise InputError(
            "A Modelfile for this family cannot hold data.system, which has three quote marks in a row, one at an "
            "end, or an invisible character. Take those out, or use export.formats=[gguf] with llama.cpp."
        )
    return [*lines, f"SYSTEM {quoted}"]


def _go_template(layout: Layout, tools: ToolLayout | None, default_system: str | None) -> str:
    place = layout.system
    opening, in_last_question = write(layout.opening), []
    if place and place.is_late:
        in_last_question = ["if and $last $system", "$system", *write(place.after), "end"]
    elif place:
        opening = ["if $system", *write(place.before), "$system", *write(place.after), "else", *opening, "end"]
    if tools:
        opening = ["if .Tools", *opening_with_tools(tools), "else", *opening, "end"]
    actions = [
        f"$system := or .System {go_string(default_system)}" if default_system else "$system := .System",
        *opening,
        "range $i, $message := .Messages",
        "$last := eq (len (slice $.Messages $i)) 1",
        *['if eq .Role "user"', *in_last_question, ".Content"],
        *["if $last", *write(layout.cue), "else", *write(layout.before_answer), "end"],
        *(calls_and_results(tools) if tools else []),
        # An answer at the very end is left open, to be continued.
        *['else if eq .Role "assistant"', ".Content", "if not $last", *write(layout.after_answer), "end"],
        "end",
        "end",
    ]
    return template_of([*(JSON_AS_TRAINED if tools else []), *actions])


def _quoted(text: str) -> str | None:
    """Quote a value. Return None where Ollama would end it early, or drop a character such as a no-break space."""
    if '"""' in f'"{text}"' or not all(c.isprintable() or c in "\n\t" for c in text):
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
