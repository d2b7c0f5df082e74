"""Loads a column of conversations, along with the images, audio and videos in their messages."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from datasets import Audio, Image, List, Video

from procfeatures.chat.messages import Message, holds_messages, is_blocks, is_json, read_messages
from procfeatures.chat.template import Template
from procfeatures.columns.features import LISTS, innermost, is_string, plain_name
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.base import Modality, ReadOptions, decoded
from procfeatures.modalities.ignored import or_ignore
from procfeatures.modalities.registry import MEDIA
from procfeatures.modalities.video import VideoFrames, VideoModality
from procfeatures.processor import Processor

# The type of a block of content, and the kind of input that it stands for.
_BLOCKS = {"image": "images", "audio": "audio", "video": "videos"}
# OpenAI's types of blocks, each with its source in a dict under the same name.
_WRAPPED = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}
#: The keys under which a block may carry its own image, audio or video.
SOURCES = (*_BLOCKS, *_WRAPPED, "url", "path", "base64", "value", "source")


class ChatModality(Modality):
    names = ("messages", "conversation", "conversations")

    def __init__(
        self, processor: Processor, reading: ReadOptions, media: Mapping[str, Modality], template: Template, column: str
    ) -> None:
        super().__init__(processor, reading)
        self.media = media
        self.reads_files = bool(media)
        self.template = template
        self.ignored = set(reading.ignored.inside(column))
        # Blocks go with the column that would have filled them.
        without = set(map(plain_name, reading.ignored.columns))
        unusable = {type: MEDIA[kind].names for type, kind in _BLOCKS.items() if kind not in media}
        self.ignored |= {type for type, names in unusable.items() if without.intersection(names)}
        self.ignored |= {wrapped for wrapped, type in _WRAPPED.items() if type in self.ignored}

    @classmethod
    def holds(cls, feature: Feature) -> bool:
        return holds_messages(feature) or is_json(feature)

    def check(self, column: str, feature: Feature) -> None:
        if not self.holds(feature) and not is_string(innermost(feature)):
            raise ProcFeaturesError(
                f'Column {column!r} should hold lists of {{"role", "content"}} or {{"from", "value"}} messages, but '
                f"holds {feature}. Convert it with Dataset.map first."
            )
        self.template.check_exists(column)

    def is_many(self, feature: Feature) -> bool:
        return False

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return iter(decoded(column, _undecoded(feature)))

    def load(self, value: object, feature: Feature | None) -> list[Message]:
        messages = read_messages(without_nulls(value, feature), self.ignored)
        for block in _blocks(messages):
            block["type"] = _WRAPPED.get(block["type"], block["type"])
            kind = _BLOCKS[block["type"]]
            if kind not in self.media:
                raise BadInput(
                    f"a message holds {block['type']!r} content, which {self.processor.name} does not take. Use the "
                    f"processor of a model that does, {or_ignore(block['type'])}",
                    blames_option=True,
                )
            for source in [_source(key, block.pop(key)) for key in SOURCES if key in block]:
                if source is not None:
                    modality = self.media[kind]
                    samples_frames = isinstance(modality, VideoModality) and not self.reading.for_function
                    load = modality.load_quickly if samples_frames else modality.load
                    # Qwen's form of a video is a list of its frames' files.
                    are_frames = kind == "videos" and isinstance(source, list) and any(_paths_of(source))
                    block[block["type"]] = load(source, List(Image()) if are_frames else None)
        return self.template.adapt_content(messages)


def place_media(messages: list[Message], row: dict[str, Any]) -> None:
    """Move a row's images, audio and videos into the empty blocks of its messages, in order."""
    with_blocks = [message for message in messages if is_blocks(message.get("content"))]
    if not with_blocks and row.keys().isdisjoint(_BLOCKS.values()):
        return
    for message in with_blocks:  # The two sides of a preference pair share their blocks.
        message["content"] = list(map(dict, message["content"]))
    for type, kind in _BLOCKS.items():
        items = row.pop(kind, [])
        items = items if isinstance(items, list) else [items]
        if items and not any(block["type"] == type for block in _blocks(messages)):
            _add_blocks(messages, type, len(items))
        empty = [block for block in _blocks(messages) if block["type"] == type and type not in block]
        if len(empty) != len(items):
            raise BadInput(
                f'the messages have {len(empty)} {{"type": "{type}"}} blocks to fill, and the row {len(items)}'
            )
        for block, item in zip(empty, items, strict=True):
            block[type] = item


def with_sampled_videos(messages: list[Message], videos: Modality | None) -> tuple[list[Message], dict[str, object]]:
    """Messages in which videos that were sampled when loading are arrays, and the options that tell the processor so.

    Those options hold for a whole call, so the conversation's other videos are sampled here too.
    """
    if not any(isinstance(block.get("video"), VideoFrames) for block in _blocks(messages)):
        return messages, {}
    assert isinstance(videos, VideoModality)
    copied = [
        {**each, "content": list(map(dict, each["content"]))} if is_blocks(each.get("content")) else each
        for each in messages
    ]
    metadata = []
    for block in _blocks(copied):
        if "video" in block:
            video = block["video"] if isinstance(block["video"], VideoFrames) else videos.sampled(block["video"], None)
            block["video"] = video.pixels
            metadata.append(dict(video.metadata or {}))
    return copied, {"do_sample_frames": False, "video_metadata": [metadata]}


def without_nulls(value: Any, feature: Feature | None) -> Any:
    """Drop the keys whose value is None from struct values.

    Arrow gives every row of a struct column all the keys, and templates act on whether a key is present. A null inside
    a `Json` feature is the user's own, and stays.
    """
    if isinstance(feature, dict) and value is not None:
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if type(item) is str else without_nulls(item, feature[key]) for key, item in present}
    if isinstance(feature, LISTS) and value is not None:
        return [without_nulls(item, feature.feature) for item in value]
    return value


def paths_in(value: object) -> Iterator[str]:
    """The files that the blocks in any part of a conversation name."""
    if isinstance(value, dict) and value.get("type") in (*_BLOCKS, *_WRAPPED):
        yield from _paths_of([value[key] for key in SOURCES if key in value and key != "base64"])
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from paths_in(item)


def _paths_of(source: object) -> Iterator[str]:
    if isinstance(source, dict):
        yield from _paths_of([source.get("url"), source.get("path")])
    elif isinstance(source, list):
        for item in source:
            yield from _paths_of(item)
    elif isinstance(source, str) and not source.startswith("data:"):
        yield source


def _source(key: str, value: object) -> object:
    """A path, a URL or the bytes of a file."""
    if key in (*_WRAPPED, "source") and isinstance(value, dict):
        if "data" in value:
            key = "base64"
            value = value["data"]
        else:
            key = "url"
            value = value.get("url")
    if not isinstance(value, str) or not (key == "base64" or value.startswith("data:")):
        return value
    try:
        return base64.b64decode(value.rpartition(",")[2])
    except ValueError as error:
        raise BadInput(f"expected base64, found {value!r:.60} ({error})") from None


def _add_blocks(messages: list[Message], type: str, count: int) -> None:
    """Add empty media blocks at each tag such as "<image>", as in LLaVA's data, or else before the first question."""
    tag = re.compile(rf"\n?<{type}>\n?")
    for message in messages:
        content = message.get("content", [])
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message["role"] != "assistant" and any(tag.search(block.get("text", "")) for block in blocks):
            message["content"] = [part for block in blocks for part in _split(block, tag, type)]
    questions = [message for message in messages if message["role"] == "user"]
    if questions and not any(block["type"] == type for block in _blocks(messages)):
        content = questions[0]["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        questions[0]["content"] = [*({"type": type} for _ in range(count)), *blocks]


def _split(block: dict, tag: re.Pattern[str], type: str) -> Iterator[dict]:
    if "text" not in block:
        yield block
        return
    for number, text in enumerate(tag.split(block["text"])):
        if number:
            yield {"type": type}
        if text:
            yield {**block, "text": text}


def _blocks(messages: list[Message]) -> Iterator[dict]:
    for message in messages:
        if isinstance(message.get("content"), list):
            blocks = (block for block in message["content"] if isinstance(block, dict))
            yield from (block for block in blocks if block.get("type") in (*_BLOCKS, *_WRAPPED))


def _undecoded(feature: Feature) -> Feature:
    """The feature with its media left as files, so that only JSON is decoded."""
    if isinstance(feature, dict):
        return {name: _undecoded(field) for name, field in feature.items()}
    if isinstance(feature, LISTS):
        return type(feature)(_undecoded(feature.feature))
    return type(feature)(decode=False) if isinstance(feature, (Image, Audio, Video)) else feature
