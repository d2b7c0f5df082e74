"""Conversations, put in the form that chat templates expect."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from datasets import Audio, Image, Video

from procfeatures.columns.marks import LISTS
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.inputs.modality import Modality, decoded
from procfeatures.inputs.processor import Processor

# The type of a block of content, and the kind of input that it stands for.
_BLOCKS = {"image": "images", "audio": "audio", "video": "videos"}
#: The keys under which a block may carry its own picture, clip or video.
SOURCES = (*_BLOCKS, "url", "path")

Message = dict[str, Any]


class Chat(Modality):
    names = ("messages", "conversation", "conversations")

    def __init__(self, processor: Processor, media: Mapping[str, Modality]) -> None:
        super().__init__(processor)
        self.media, self.reads_files = media, bool(media)

    def check(self, column: str, feature: Feature) -> None:
        fields = feature.feature if isinstance(feature, LISTS) else feature
        if type(fields).__name__ != "Json" and not (isinstance(fields, dict) and "role" in fields):
            raise ProcFeaturesError(
                f'Column {column!r} should hold lists of {{"role", "content"}} messages, but holds {feature}. '
                "Convert it with Dataset.map first."
            )
        if (
            not getattr(self.processor.original, "chat_template", None)
            and "chat_template" not in self.processor.chat_kwargs
        ):
            raise ProcFeaturesError(
                f"Column {column!r} holds conversations, but {self.processor.name} has no chat template. Use the "
                'checkpoint of a chat model, or pass processor_kwargs={"chat_template": ...}.'
            )
        if not self.processor.multimodal and "add_special_tokens" in self.processor.kwargs["text"]:
            raise ProcFeaturesError("The chat template adds the special tokens. Remove add_special_tokens.")

    def is_many(self, feature: Feature) -> bool:
        return False

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return iter(decoded(column, _undecoded(feature)))

    def load(self, value: list, feature: Feature | None) -> list[Message]:
        if not value or None in value:
            raise BadInput("expected messages, found none or a None among them")
        messages = without_nulls(value, feature)
        for message in messages:
            if self.processor.multimodal and isinstance(message.get("content"), str):
                # Their templates loop over the content, and would make nothing of a string's characters.
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "content" not in message and "tool_calls" not in message:
                raise BadInput(f"expected content in every message, found {message!r:.120}")
        for block in _blocks(messages):
            kind = _BLOCKS[block["type"]]
            if kind not in self.media:
                raise BadInput(f"a message holds {block['type']!r} content, which {self.processor.name} does not take")
            for source in [block.pop(key) for key in SOURCES if key in block]:
                if source is not None:
                    block[block["type"]] = self.media[kind].load(source, None)
        return messages


def place_media(arguments: dict[str, Any]) -> dict[str, object]:
    """Move a row's pictures, clips and videos into the empty blocks of its messages, in order."""
    for type, kind in _BLOCKS.items():
        items = arguments.pop(kind, [])
        items = items if isinstance(items, list) else [items]
        empty = [block for block in _blocks(arguments["messages"]) if block["type"] == type and type not in block]
        if len(empty) != len(items):
            raise BadInput(
                f'the messages have {len(empty)} {{"type": "{type}"}} blocks to fill, and the row {len(items)}'
            )
        for block, item in zip(empty, items, strict=True):
            block[type] = item
    return arguments


def without_nulls(value: Any, feature: Feature | None) -> Any:
    """Arrow gives every dict of a struct the keys of all, and templates take a key's presence to mean something.

    A null inside a `Json` feature is the user's own, and stays.
    """
    if isinstance(feature, dict) and value is not None:
        return {key: without_nulls(item, feature[key]) for key, item in value.items() if item is not None}
    if isinstance(feature, LISTS) and value is not None:
        return [without_nulls(item, feature.feature) for item in value]
    return value


def paths_in(value: object) -> Iterator[str]:
    """The files that the blocks in any part of a conversation name."""
    if isinstance(value, dict) and value.get("type") in tuple(_BLOCKS):
        yield from (value[key] for key in SOURCES if isinstance(value.get(key), str))
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from paths_in(item)


def _blocks(messages: list[Message]) -> Iterator[dict]:
    for message in messages:
        if isinstance(message.get("content"), list):
            yield from (block for block in message["content"] if block.get("type") in _BLOCKS)


def _undecoded(feature: Feature) -> Feature:
    """The feature with its media left as files, so that only JSON is decoded."""
    if isinstance(feature, dict):
        return {name: _undecoded(field) for name, field in feature.items()}
    if isinstance(feature, LISTS):
        return type(feature)(_undecoded(feature.feature))
    return type(feature)(decode=False) if isinstance(feature, (Image, Audio, Video)) else feature
