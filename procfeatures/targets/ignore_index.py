"""Which value of a segmentation map a processor takes for "no class"."""

import numpy as np
import PIL.Image

from procfeatures.processor import Processor

USUAL_IGNORE_INDEX = 255

# For a class of processor, whether giving it an ignore index makes it reduce the labels.
_REDUCES: dict[type, bool] = {}


def no_class(processor: Processor) -> int:
    """Reducing labels drops class 0, and subtracts 1 from the others."""
    own = processor.setting("images", "ignore_index")
    if processor.setting("images", "do_reduce_labels") or (own is not None and index_reduces_labels(processor)):
        return 0
    return USUAL_IGNORE_INDEX if own is None else own


def lacks_index(processor: Processor) -> bool:
    """Whether a processor that makes an object of each class, as Mask2Former's does, would make one of 255 too."""
    return processor.setting("images", "ignore_index", 0) is None and "ignore_index" in processor.accepted("images")


def index_reduces_labels(processor: Processor) -> bool:
    """True for EoMT's processor, which has no `do_reduce_labels`."""
    part = processor.parts["images"]
    accepted = processor.accepted("images") if type(part) not in _REDUCES else ()
    if "ignore_index" in accepted and "do_reduce_labels" not in accepted:
        maps = [np.full((64, 64), 5, np.uint8)]
        options = {"ignore_index": USUAL_IGNORE_INDEX, "return_tensors": "pt"}
        outputs = part([PIL.Image.new("RGB", (64, 64))], segmentation_maps=maps, **options)
        _REDUCES[type(part)] = "class_labels" in outputs and 4 in outputs["class_labels"][0]
    return _REDUCES.setdefault(type(part), False)
