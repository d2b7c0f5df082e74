"""A processor for each thread that reads a lazy dataset."""

import threading
from dataclasses import replace
from weakref import WeakKeyDictionary

from procfeatures.transform.base import Transform
from procfeatures.transform.pipeline import Pipeline


class _Own(threading.local):
    def __init__(self) -> None:
        self.copies: WeakKeyDictionary[Transform, Transform] = WeakKeyDictionary()


_OWN = _Own()


def for_this_thread(pipeline: Pipeline) -> Pipeline:
    """The pipeline with this thread's copy of its transform.

    A call leaves settings on a processor, such as a tokenizer's truncation, so threads cannot share one. Reads never
    call the transform that is copied, so no copy catches it in the middle of a call.
    """
    transform = pipeline.transform
    if transform not in _OWN.copies:
        _OWN.copies[transform] = transform.private()
    return replace(pipeline, transform=_OWN.copies[transform])
