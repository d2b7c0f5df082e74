"""Run any transformers processor over a dataset, with true shapes and dtypes and fast reads."""

from procfeatures.api import infer_features, map_with_processor, pack
from procfeatures.collate.collator import Collator
from procfeatures.collate.loading import loader
from procfeatures.errors import ProcFeaturesError
from procfeatures.inspection.checking import check
from procfeatures.inspection.showing import show
from procfeatures.read.formatting import with_format

__all__ = [
    "Collator",
    "ProcFeaturesError",
    "check",
    "infer_features",
    "loader",
    "map_with_processor",
    "pack",
    "show",
    "with_format",
]
