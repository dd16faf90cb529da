"""Writing Go templates as lists of actions."""

_ESCAPES = {"\\": r"\\", '"': r"\x22", "\n": r"\n"}


def template_of(actions: list[str]) -> str:
    lines, depth = [], 0
    for action in actions:
        depth -= action.startswith(("else", "end"))
        lines.append("  " * depth + "{{- " + action + " }}")
        depth += action.startswith(("if ", "else", "range ", "define ")) and not action.endswith("{{ end")
    return "\n".join(lines)


def write(text: str) -> list[str]:
    return [go_string(text)] if text else []


def go_string(text: str) -> str:
    return '"' + "".join(_ESCAPES.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'
