"""Conversations as people store them, turned into the messages that chat templates take."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from procfeatures.chat.anthropic import without_tool_blocks
from procfeatures.columns.features import LISTS, innermost, plain_name
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.modalities.ignored import or_ignore, without_fields

Message = dict[str, Any]

#: The key under which an answer that has been read holds its reasoning, however that was stored.
REASONING = "reasoning"
#: The name in `ignore=` for the content of messages that call tools.
TEXT_BESIDE_CALLS = "text_beside_tool_calls"

# The keys, block types and roles under which reasoning is stored.
_REASONING_NAMES = ("reasoning_content", REASONING, "thinking", "thought", "reasoning_text", "chain_of_thought")
_CALL_ROLES = ("function_call", "tool_call")
# What ShareGPT and its descendants call each role.
_SPEAKERS = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("bot", "chatbot", "agent", "ai"), "assistant"),
    **dict.fromkeys((*_CALL_ROLES, *_REASONING_NAMES), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response", "tool_response", "tool_result"), "tool"),
    "system": "system",
}
# The keys under which a message or a block holds its text.
_TEXT_KEYS = ("content", "value", "text")
_TEXT_BLOCKS = ("text", "input_text", "output_text")
# These keys are read in any case, and with spaces around them. Others stay as they are, for templates that read them.
_KNOWN_KEYS = {"role", "from", "tool_calls", "function_call", *_TEXT_KEYS, *_REASONING_NAMES}
#: A key with such a name holds content. Any other that the template does not read is metadata.
CONTENT_KEY = re.compile(
    r"(\w+_)?(reasoning|think(ing)?|thoughts?|scratchpad|refusal|(tool|function)_?(calls?|uses?|results?))"
    r"(_(content|text|details|trace|steps|blocks))?"
    r"|analysis|recipient|functions|tools|parts|(image|audio|video|attachment|document)s?"
)
_USUAL_KEYS = {"role", "content"}


def holds_messages(feature: Feature) -> bool:
    """Whether a feature is a message, a list of them, or a dict of their lists."""
    item = feature.feature if isinstance(feature, LISTS) else feature
    return isinstance(item, dict) and _is_message(item)


def is_json(feature: Feature) -> bool:
    """Whether a feature holds values of any structure. Older versions of datasets have no such feature."""
    return type(innermost(feature)).__name__ == "Json"


def is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and _is_message(first)


def is_blocks(content: object) -> bool:
    """Whether `content` is a list of typed blocks, and not a string or some other structure that a tool returned."""
    return isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content)


def parsed(value: object, what: str, column: str | None = None) -> Any:
    """Parse a value if it is JSON text. Blank text gives None. `column` is given if the row can do without it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        advice = "" if column is None else f". Convert it, {or_ignore(column)}"
        raise BadInput(f"expected {what} as JSON, found {value!r:.80} ({error}){advice}") from None


def role_of(message: Mapping[str, object]) -> str | None:
    """The role of a message as it is stored, under its usual name. None for any other dict."""
    speakers = [value for key, value in message.items() if plain_name(key) in ("role", "from") and value]
    speaker = _normalised_role(speakers[0]) if speakers else None
    return _SPEAKERS.get(speaker or "", speaker)


def texts_of(message: Message) -> list[str]:
    content = message.get("content")
    if isinstance(content, list) and is_blocks(content):
        return [block["text"] for block in content if block["type"] == "text"]
    return [content] if isinstance(content, str) else []


def text_of(message: Message) -> str:
    return "".join(texts_of(message))


def read_messages(value: object, ignored: Collection[str] = ()) -> list[Message]:
    """Read a conversation, without the keys, roles and types of block that are `ignored`."""
    value = parsed(value, "messages")
    if isinstance(value, dict) and _is_message(value):
        value = _from_dict(value)
    if not isinstance(value, list) or not value or None in value:
        raise BadInput("expected messages, found none or a None among them")
    messages: list[Message] = []
    previous = None
    for stored in _as_stored(value, ignored):
        message, speaker = _read_message(stored, ignored)
        if message["role"] in ignored:
            continue
        # Some data has one answer as several messages: its reasoning, its text and each of its calls.
        if message["role"] == "assistant" and previous in _REASONING_NAMES:
            messages[-1] = {**message, REASONING: _joined([messages[-1][REASONING], message.get(REASONING, "")])}
        elif speaker in _CALL_ROLES and messages and messages[-1]["role"] == "assistant":
            calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            messages[-1] = {**message, **messages[-1], "tool_calls": calls}
        else:
            messages.append(message)
        previous = speaker
    return messages


def read_tools(value: object, column: str | None = None) -> list[dict] | None:
    """A row's tools. None if there are none, because some templates render even an empty list."""
    value = parsed(value, "tools", column)
    if isinstance(value, list):
        return [tool for item in value for tool in read_tools(item, column) or ()] or None
    if not value:
        return None
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict):
        raise BadInput(f"expected each tool to be a dict, found {value!r:.80}")
    if "parameters" not in function:
        return [value]
    function = {**function, "parameters": parsed(function["parameters"], "a tool's parameters")}
    return [{**value, "function": function} if "function" in value else function]


def _as_stored(messages: list, ignored: Collection[str]) -> Iterator[object]:
    for stored in messages:
        message = without_fields(parsed(stored, "a message"), ignored)
        blocks = message.get("content") if isinstance(message, dict) else None
        if isinstance(blocks, list) and is_blocks(blocks) and any(str(b["type"]).startswith("tool_") for b in blocks):
            yield from without_tool_blocks({**message, "content": [b for b in blocks if b["type"] not in ignored]})
        else:
            yield message


def _is_message(fields: Mapping[str, object]) -> bool:
    keys = set(map(plain_name, fields))
    return ("role" in keys and not keys.isdisjoint((*_TEXT_KEYS, "tool_calls"))) or {"from", "value"} <= keys


def _from_dict(value: dict) -> list[Message]:
    """One message, or messages that are stored as a dict of lists."""
    if not all(isinstance(item, list) for item in value.values()):
        return [value]
    rows = zip(*value.values(), strict=True)
    return [{key: item for key, item in zip(value, row, strict=True) if item is not None} for row in rows]


def _read_message(stored: object, ignored: Collection[str]) -> tuple[Message, str]:
    """The message in its usual form, and its role as it was stored."""
    if type(stored) is dict and stored.keys() == _USUAL_KEYS and _is_usual(stored["role"], stored["content"]):
        return dict(stored), stored["role"]
    message = _with_known_keys(stored) if isinstance(stored, dict) else {}
    speaker = _read_role(message, stored)
    if message["role"] == "assistant" and message.get("channel") == "analysis" and "recipient" not in message:
        speaker = REASONING  # OpenAI's Harmony format
    if message.get("content") is None and (keys := [key for key in _TEXT_KEYS[1:] if key in message]):
        message["content"] = message.pop(keys[0])
    thoughts = _pop_reasoning(message) if message["role"] == "assistant" else []
    if speaker in _CALL_ROLES and "tool_calls" not in message:
        message["function_call"] = message.get("content")
        message["content"] = ""
    elif speaker in _REASONING_NAMES:
        thoughts.append(_block_text(message))
        message["content"] = ""
    if "tool_calls" in message or "function_call" in message:
        _read_calls(message)
    if is_blocks(message.get("content")):
        blocks = [_read_block(block) for block in message["content"] if block["type"] not in ignored]
        is_thought = [message["role"] == "assistant" and block["type"] in _REASONING_NAMES for block in blocks]
        thoughts += [_block_text(block) for block, holds in zip(blocks, is_thought, strict=True) if holds]
        message["content"] = [block for block, holds in zip(blocks, is_thought, strict=True) if not holds] or ""
    if thoughts:
        message[REASONING] = _joined(thoughts)
    if message.get("content") is None and "tool_calls" not in message and any(map(CONTENT_KEY.fullmatch, message)):
        message["content"] = ""
    is_content = isinstance(message.get("content"), str) or is_blocks(message.get("content"))
    if not is_content and "tool_calls" not in message and (message["role"] != "tool" or message.get("content") is None):
        raise BadInput(f"expected text or blocks as the content of every message, found {message!r:.120}")
    return message, speaker


def _is_usual(role: object, content: object) -> bool:
    """Whether a message with only these two needs no conversion."""
    return role in ("user", "assistant", "system", "tool") and isinstance(content, str)


def _with_known_keys(stored: dict) -> Message:
    message = {}
    for key, value in stored.items():
        name = plain_name(key) if plain_name(key) in _KNOWN_KEYS else key
        if value is not None or (name == "content" and name not in message):
            message[name] = value
    return message


def _read_role(message: Message, stored: object) -> str:
    """Give the message's role its usual name, and return the name that it had."""
    if "role" in message:
        speaker = _normalised_role(message["role"])
        if speaker in _SPEAKERS and speaker != "observation":  # GLM's templates expect this role.
            message["role"] = _SPEAKERS[speaker]
        return speaker
    if "from" not in message:
        raise BadInput(f'expected messages with a "role" and "content", found {stored!r:.120}')
    speaker = _normalised_role(message.pop("from"))
    if speaker not in _SPEAKERS:
        raise BadInput(f"expected a message from one of {sorted(_SPEAKERS)}, found one from {speaker!r}")
    message["role"] = _SPEAKERS[speaker]
    return speaker


def _normalised_role(role: object) -> str:
    """Normalise a role. Templates print any role, so an answer by "Assistant: " would silently get no loss."""
    return unicodedata.normalize("NFKC", str(role)).strip().rstrip(".:").lower()


def _pop_reasoning(message: Message) -> list[str]:
    """Each key of reasoning holds a string or blocks of text."""
    keys = [key for key in _REASONING_NAMES if key in message and not isinstance(message[key], (bool, int, float))]
    return [_block_text({"text": message.pop(key)}) for key in keys]


def _read_calls(message: Message) -> None:
    calls = _as_list(message.pop("tool_calls", None), "tool calls")
    if not calls:  # OpenAI's older form, and ShareGPT's
        functions = _as_list(message.pop("function_call", None), "a function call")
        calls = [each if "function" in each else {"type": "function", "function": each} for each in functions]
    if calls:  # Some templates treat an empty list as a call, and leave out the content.
        message["tool_calls"] = calls


def _as_list(value: object, what: str) -> list[dict]:
    value = parsed(value, what) or []
    items = [parsed(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadInput(f"expected {what} with a name and arguments, found {value!r:.80}")
    return items


def _read_block(stored: dict) -> dict:
    block = {key: item for key, item in stored.items() if item is not None}
    if block.get("type") not in _TEXT_BLOCKS:
        return block
    others = {key: item for key, item in block.items() if key not in _TEXT_KEYS}
    return {**others, "type": "text", "text": _block_text(block)}


def _block_text(block: dict) -> str:
    """The text of a block, under whichever of the usual keys. It may itself be blocks."""
    values = [block[key] for key in (*_TEXT_KEYS, *_REASONING_NAMES) if key in block]
    if not values or not all(isinstance(value, str) or is_blocks(value) for value in values):
        raise BadInput(f'expected a string under "text" in each block of text, found {block!r:.120}')
    texts = [value if isinstance(value, str) else "".join(map(_block_text, value)) for value in values]
    return texts[0] if len(texts) == 1 else _joined(texts)


def _joined(texts: list[str]) -> str:
    """Data for several templates has the same text under several keys."""
    return "\n\n".join(dict.fromkeys(text for text in texts if text.strip()))
