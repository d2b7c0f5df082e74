"""The forms in which templates expect tool calls and their results, and made-up samples of them for probing."""

import json
from collections.abc import Iterator
from itertools import product

from procfeatures.chat.columns import from_json
from procfeatures.chat.messages import Message, is_blocks

_CALL_ID = "call00001"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}, "required": ["a"]}
SAMPLE_TOOL = {"type": "function", "function": {"name": "f", "description": "c", "parameters": _PARAMETERS}}
SAMPLE_RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": "b"}


def sample_call(argument: str) -> Message:
    return {"type": "function", "id": _CALL_ID, "function": {"name": "f", "arguments": {"a": argument}}}


def wrapped_tool(tool: dict) -> dict:
    """A tool's schema in OpenAI's form. Anthropic calls the parameters "input_schema"."""
    if "function" in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def names_in_tool(tool: object) -> list[str]:
    """The names of a tool and of its parameters. Some data lists those without the rest of a JSON schema."""
    function = wrapped_tool(tool)["function"] if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return []
    parameters = function.get("parameters")
    fields: dict = {}
    if isinstance(parameters, dict):
        is_schema = "properties" in parameters or isinstance(parameters.get("type"), str)
        fields = (parameters.get("properties") or {}) if is_schema else parameters
    return [name for name in (function.get("name"), *fields) if isinstance(name, str)]


def calls_in_answer(answer: str, tools: list[dict]) -> list[Message]:
    """The calls, if an answer is nothing but the JSON of calls to these tools, as in xLAM's data."""
    value = from_json(answer)
    names = [name for tool in tools for name in names_in_tool(tool)[:1]]
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or call.keys() != {"name", "arguments"} or call["name"] not in names:
            return []
        calls.append({"type": "function", "function": call})
    return calls


def call_forms(messages: list[Message]) -> Iterator[tuple[list[Message], list[object]]]:
    """Yield the messages in each form that a template might expect.

    Tool arguments and results are tried as structures and as JSON text. Absent content is tried unchanged, empty and as
    None. Each form comes with its structures, which must not appear in the text as Python's `repr`.
    """
    is_structure = [
        not isinstance(m.get("content"), (str, type(None))) and not is_blocks(m["content"]) for m in messages
    ]
    empties: list[Message] = [{}, {"content": ""}, {"content": None}]
    for as_text, results_as_text, empty in product((False, True), sorted({False, any(is_structure)}), empties):
        formed: list[Message] = []
        structures: list[object] = []
        for message, is_result in zip(messages, is_structure, strict=True):
            if "tool_calls" in message:
                calls = [_with_arguments(call, as_text, structures) for call in message["tool_calls"]]
                message = {**message, "tool_calls": calls, **({} if message.get("content") else empty)}
            elif is_result and results_as_text:
                message = {**message, "content": json.dumps(message["content"], ensure_ascii=False)}
            elif is_result:
                structures += message["content"] if isinstance(message["content"], list) else [message["content"]]
            formed.append(message)
        yield formed, structures


def _with_arguments(call: Message, as_text: bool, reparsed: list[object]) -> Message:
    arguments = call.get("function", call).get("arguments")
    if as_text and isinstance(arguments, dict):
        return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
    if as_text or not isinstance(arguments, str):
        return call
    try:
        reparsed.append(json.loads(arguments) if arguments.strip() else {})
    except ValueError:
        return call  # Some tools take plain text, such as code.
    return with_function(call, arguments=reparsed[-1])


def with_function(call: Message, **fields: object) -> Message:
    return {**call, "function": {**call["function"], **fields}} if "function" in call else {**call, **fields}
