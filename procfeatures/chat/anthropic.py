"""Anthropic's format, in which tool calls and their results are blocks of content."""

from typing import Any


def without_tool_blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The message with its calls under "tool_calls", or else a message for each result and one for any other blocks."""
    blocks = message["content"]
    calls = [_call(block) for block in blocks if block["type"] == "tool_use"]
    results = [_result(block) for block in blocks if block["type"] == "tool_result"]
    others = [block for block in blocks if block["type"] not in ("tool_use", "tool_result")]
    if calls:
        return [*results, {**message, "content": others or "", "tool_calls": [*message.get("tool_calls", ()), *calls]}]
    return [*results, {**message, "content": others}] if others else results


def _call(block: dict[str, Any]) -> dict[str, Any]:
    function = {"name": block.get("name"), "arguments": block.get("input") or {}}
    return {"type": "function", "function": function, **({"id": block["id"]} if block.get("id") else {})}


def _result(block: dict[str, Any]) -> dict[str, Any]:
    result = {"role": "tool", "content": block.get("content") or ""}
    return {**result, "tool_call_id": block["tool_use_id"]} if block.get("tool_use_id") else result
