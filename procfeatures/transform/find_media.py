"""Finds the columns of images, audio and videos: by their feature, then by their name, then by their values."""

from __future__ import annotations

from collections.abc import Collection

from datasets import Features, Value

from procfeatures.columns.features import innermost
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import is_row_fault
from procfeatures.modalities.base import Modality, ReadOptions
from procfeatures.modalities.file_kinds import may_exist, names_files
from procfeatures.modalities.registry import MEDIA
from procfeatures.processor import Processor, parts_of
from procfeatures.targets.base import Search
from procfeatures.targets.registry import TARGETS

_FILE_NAMES = ("path", "file", "file_name", "filename", "file_path", "filepath", "bytes")


def candidates(search: Search, kind: str) -> list[str]:
    """The columns that most likely hold one kind of the processor's input."""
    processor = search.processor
    found = by_feature_or_name(search.features, MEDIA[kind])
    if not found and search.options.function is None:  # A function gets any other column as it is, and may open it.
        kinds = [kind]
        if processor.takes_frames:
            kinds.append("videos")
            found = by_feature_or_name(search.features, MEDIA["videos"])
        found = found or _by_values(search, kinds)
    taken = [t for t in TARGETS if not t.goes_to_processor or not processor.arguments().isdisjoint(t.arguments[:1])]
    target_names = {name for target in taken for name in target.names}
    return [name for name in found if name not in target_names] or found


def by_feature_or_name(features: Features, modality: type[Modality]) -> list[str]:
    typed = [name for name, feature in features.items() if modality.holds(feature)]
    named = [name for name in features if name.lower() in modality.names]
    return [name for name in typed if name in named] or typed or named


def transcribed_kind(processor: Processor) -> str | None:
    """ "audio" for a speech processor and "images" for OCR. Their text is what the model is to write, as `labels`."""
    # An old processor may also offer its image processor under the name of a feature extractor.
    kinds = [kind for kind, part in processor.parts.items() if kind in MEDIA and kind in parts_of(part)]
    if not processor.multimodal or len(kinds) != 1 or getattr(processor.original, "chat_template", None):
        return None
    (kind,) = kinds
    try:
        outputs = processor({kind: MEDIA[kind](processor, ReadOptions()).samples()[:1], "text": ["a"]})
    except Exception as error:
        if not is_row_fault(error):
            raise
        return None
    return kind if "labels" in outputs else None


def _by_values(search: Search, kinds: Collection[str]) -> list[str]:
    """Files that exist come first, because a name such as "1.jpg" may be only metadata."""
    features = search.features
    processor = search.processor
    if "audio" in kinds and (waveforms := [name for name, feature in features.items() if _holds_samples(feature)]):
        return waveforms
    columns = [name for name, feature in features.items() if _could_hold_files(feature)]
    rows = search.sample(columns)
    values = {name: [row[name] for row in rows] for name in columns}
    found = [name for name in columns if any(names_files(values[name], kind) for kind in kinds)]
    existing = [name for name in found if any(map(may_exist, values[name]))]
    if existing:
        return [name for name in existing if name.lower() in _FILE_NAMES] or existing
    if not processor.multimodal:
        return [name for name in features if name.lower() in _FILE_NAMES] or found
    return found if found and transcribed_kind(processor) else []


def _holds_samples(feature: Feature) -> bool:
    fields = innermost(feature)
    return isinstance(fields, dict) and {"array", "sampling_rate"} <= fields.keys()


def _could_hold_files(feature: Feature) -> bool:
    fields = innermost(feature)
    if isinstance(fields, dict):
        return not fields.keys().isdisjoint(["path", "bytes"]) and "array" not in fields
    return isinstance(fields, Value) and ("string" in fields.dtype or "binary" in fields.dtype)
