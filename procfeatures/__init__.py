"""Run any transformers processor over a dataset, with true shapes and dtypes and fast reads."""

from procfeatures.api import infer_features, map_with_processor, pack
from procfeatures.checks.check import check
from procfeatures.collate.collator import Collator
from procfeatures.collate.loader import loader
from procfeatures.display.show import show
from procfeatures.errors import ProcFeaturesError
from procfeatures.read.with_format import with_format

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
