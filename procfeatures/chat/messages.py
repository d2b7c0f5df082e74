"""Conversations as people store them, turned into the messages that chat templates take."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any

from procfeatures.columns.features import LISTS, innermost
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput

Message = dict[str, Any]

# What ShareGPT and its descendants call each role.
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "system": "system",
}


def holds_messages(feature: Feature) -> bool:
    """Whether a feature is a list of messages, or a dict of their lists."""
    if isinstance(feature, LISTS):
        return isinstance(feature.feature, dict) and _is_message(feature.feature)
    return isinstance(feature, dict) and _is_message(feature) and all(isinstance(f, LISTS) for f in feature.values())


def is_json(feature: Feature) -> bool:
    """Whether a feature holds values of any structure. Older versions of datasets have no such feature."""
    return type(innermost(feature)).__name__ == "Json"


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and _is_message(value[0])


def is_blocks(content: object) -> bool:
    """Whether `content` is a list of typed blocks, and not a string or some other structure that a tool returned."""
    return isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content)


def parsed(value: object, what: str) -> Any:
    """Parse a value if it is JSON text. Blank text gives None."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise BadInput(f"expected {what} as JSON, found {value!r:.80} ({error})") from None


def read_messages(value: object) -> list[Message]:
    value = parsed(value, "messages")
    if isinstance(value, dict) and _is_message(value):
        rows = zip(*value.values(), strict=True)
        value = [{key: item for key, item in zip(value, row, strict=True) if item is not None} for row in rows]
    if not isinstance(value, list) or not value or None in value:
        raise BadInput("expected messages, found none or a None among them")
    return [_read_message(parsed(message, "a message")) for message in value]


def read_tools(value: object) -> list[dict] | None:
    """A row's tools. None if there are none, because some templates render even an empty list."""
    tools = parsed(value, "tools")
    if not tools:
        return None
    tools = [parsed(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict):
            raise BadInput(f"expected each tool to be a dict, found {tool!r:.80}")
        if "parameters" in function:
            function["parameters"] = parsed(function["parameters"], "a tool's parameters")
    return tools


def _is_message(fields: Mapping[str, object]) -> bool:
    has_content = "content" in fields or "tool_calls" in fields
    return ("role" in fields and has_content) or {"from", "value"} <= fields.keys()


def _read_message(message: object) -> Message:
    if not isinstance(message, dict) or (message.get("role") is None and message.get("from") is None):
        raise BadInput(f'expected messages with a "role" and "content", found {message!r:.120}')
    message = {key: value for key, value in message.items() if value is not None or key == "content"}
    if "role" not in message:
        message = _from_sharegpt(message)
    elif (
        role := _normalised_role(message["role"])
    ) in _SPEAKERS and role != "observation":  # GLM's templates expect this role.
        message["role"] = _SPEAKERS[role]
    if "function_call" in message and "tool_calls" not in message:  # OpenAI's older form
        message["tool_calls"] = {
            "type": "function",
            "function": parsed(message.pop("function_call"), "a function call"),
        }
    if is_blocks(message.get("content")):
        message["content"] = [
            {key: item for key, item in block.items() if item is not None} for block in message["content"]
        ]
    if "tool_calls" in message:
        calls = parsed(message.pop("tool_calls"), "tool calls")
        if calls:  # Some templates treat an empty list as a call, and leave out the content.
            message["tool_calls"] = (
                [parsed(call, "a tool call") for call in calls] if isinstance(calls, list) else [calls]
            )
    is_content = isinstance(message.get("content"), str) or is_blocks(message.get("content"))
    if not is_content and "tool_calls" not in message and (message["role"] != "tool" or message.get("content") is None):
        raise BadInput(f"expected text or blocks as the content of every message, found {message!r:.120}")
    return message


def _normalised_role(role: object) -> str:
    """Normalise a role. Templates print any role, so an answer by "Assistant: " would silently get no loss."""
    return unicodedata.normalize("NFKC", str(role)).strip().rstrip(".:").lower()


def _from_sharegpt(message: Message) -> Message:
    speaker = _normalised_role(message.pop("from"))
    value = message.pop("value", None)
    if speaker not in _SPEAKERS:
        raise BadInput(f"expected a message from one of {sorted(_SPEAKERS)}, found one from {speaker!r}")
    if speaker != "function_call":
        return {"role": _SPEAKERS[speaker], "content": value, **message}
    calls = parsed(value, "a function call")
    calls = calls if isinstance(calls, list) else [calls]
    calls = [{"type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": calls, **message}
