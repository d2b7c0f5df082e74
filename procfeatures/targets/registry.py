"""Every kind of target."""

from procfeatures.targets.base import Target
from procfeatures.targets.boxes import Boxes
from procfeatures.targets.depth import DepthMaps
from procfeatures.targets.instance_classes import InstanceClasses
from procfeatures.targets.keypoints import Keypoints, ObjectKeypoints
from procfeatures.targets.masks import InstanceMasks, SegmentationMaps
from procfeatures.targets.object_masks import ObjectMasks
from procfeatures.targets.word_labels import WordLabels

#: A target that adds to another comes after it.
TARGETS: tuple[Target, ...] = (
    *(Boxes(), ObjectMasks(), ObjectKeypoints()),
    *(SegmentationMaps(), InstanceClasses(), InstanceMasks()),
    *(DepthMaps(), Keypoints(), WordLabels()),
)

#: The keys of `inputs=` that go to a target and not to the processor.
OWN_ARGUMENTS = tuple(argument for target in TARGETS if not target.goes_to_processor for argument in target.arguments)


def target_named(name: str) -> Target:
    """The target with this class name, which is how a `Role` refers to it."""
    return next(target for target in TARGETS if type(target).__name__ == name)
