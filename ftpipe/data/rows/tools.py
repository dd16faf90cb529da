"""Tool definitions and calls, from each vendor's spelling to OpenAI's."""

from typing import Any

from ftpipe.data.messages import ToolCall, Tools
from ftpipe.data.rows.leftovers import Leftovers
from ftpipe.data.rows.records import RowError, as_list, parse_json, take

_ARGUMENTS = ("arguments", "parameters", "args", "input")


def read_tools(value: Any) -> Tools:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools: list[dict[str, Any]] = []
    for tool in as_list(value, "tools"):
        tool = parse_json(tool, "a tool") if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise RowError("each tool must be an object with a name and parameters")
        # Gemini and Bedrock each have a list inside.
        inner = take(dict(tool), "functionDeclarations", "function_declarations", "tools")
        tools += read_tools(inner) or [] if inner else [tool if "function" in tool else _wrapped(tool)]
    return tools or None


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for key, value in (tool.get("toolSpec") or tool).items():
        if key in ("input_schema", "inputSchema") and isinstance(value, dict):
            function["parameters"] = value.get("json", value)
        elif (key, value) != ("type", "function"):
            function[key] = value
    return {"type": "function", "function": function}


def read_call(call: Any, leftovers: Leftovers) -> ToolCall:
    outer = dict(call) if isinstance(call, dict) else {}
    inner = take(outer, "function")
    function = dict(inner) if isinstance(inner, dict) else outer
    if not isinstance(name := take(function, "name"), str):
        raise RowError("a tool call has no name")
    arguments = take(function, *_ARGUMENTS)
    if isinstance(arguments, str):
        arguments = parse_json(arguments.strip() or "{}", f"the text of the arguments to {name}")
    if not isinstance(arguments, dict | None):
        raise RowError(f"the arguments to {name} must be an object")
    identity = take(outer, "call_id", "id", "toolUseId")
    rest = {key: value for key, value in (outer | function).items() if key not in ("type", "index", "id")}
    if not arguments and (others := [key for key, value in rest.items() if value and isinstance(value, dict)]):
        raise RowError(f"the call to {name} has no arguments, but has {others[0]}; if those are they, rename that key")
    leftovers.leave(rest, "a call")
    return ToolCall(name, arguments or {}, identity if isinstance(identity, str) else None)
