"""Run any transformers processor over a dataset, with true shapes and dtypes and fast reads."""

from .api import infer_features, map_with_processor
from .collator import Collator
from .errors import ProcFeaturesError
from .formatting import with_format
from .loading import loader

__all__ = ["Collator", "ProcFeaturesError", "infer_features", "loader", "map_with_processor", "with_format"]
