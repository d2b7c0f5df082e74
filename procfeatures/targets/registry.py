"""Every kind of target."""

from procfeatures.modalities.base import ColumnMapping
from procfeatures.targets.base import Target
from procfeatures.targets.boxes import Boxes
from procfeatures.targets.masks import InstanceMasks, SegmentationMaps
from procfeatures.targets.word_labels import WordLabels

TARGETS: tuple[Target, ...] = (Boxes(), SegmentationMaps(), InstanceMasks(), WordLabels())


def targets_in(mapping: ColumnMapping) -> list[Target]:
    return [target for target in TARGETS if not mapping.keys().isdisjoint(target.arguments)]


def target_named(name: str) -> Target:
    """The target with this class name, which is how a `Role` refers to it."""
    return next(target for target in TARGETS if type(target).__name__ == name)
