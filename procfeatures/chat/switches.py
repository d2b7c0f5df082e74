"""Finds the messages that a chat template may react to, as SmolLM3's does to "/no_think" in the system prompt.

What a template writes around an answer is learnt from made-up conversations. That does not hold after such a message.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jinja2 import nodes

from procfeatures.chat.messages import Message, text_of
from procfeatures.compat import hf_processor

_USUAL_KEYS = frozenset({"role", "content", "name", "tool_call_id"})


class Switches:
    def __init__(self, sources: Sequence[str]) -> None:
        trees = list(map(hf_processor.parsed_template, sources))
        self._texts = {text for tree in trees for text in _searched_texts(tree)}
        self._keys = {node.attr for tree in trees for node in tree.find_all(nodes.Getattr)}
        self._keys |= {text for tree in trees for text in _strings_in(tree)}
        self._keys -= _USUAL_KEYS

    def are_in(self, messages: Sequence[Message]) -> bool:
        """Whether a message that is not an answer has a key that the template reads, or a text that it looks for."""
        others = [message for message in messages if message["role"] != "assistant"]
        if any(message[key] for message in others for key in self._keys.intersection(message)):
            return True
        contents = "\n".join(map(text_of, others)) if self._texts else ""
        return any(text in contents for text in self._texts)


def _searched_texts(tree: nodes.Node) -> Iterator[str]:
    """The strings that a template tests with `in`, `startswith` or `endswith`."""
    for test in tree.find_all(nodes.Compare):
        if isinstance(test.expr, nodes.Const) and test.ops[0].op in ("in", "notin"):
            text = test.expr.value
            if isinstance(text, str) and text.strip() and not text.isidentifier():  # A plain word is a dict's key.
                yield text
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in ("startswith", "endswith"):
            arguments = nodes.List(call.args)
            yield from filter(str.strip, _strings_in(arguments))


def _strings_in(tree: nodes.Node) -> Iterator[str]:
    return (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
