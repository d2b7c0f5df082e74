"""Run any transformers processor over a dataset, with true shapes and dtypes and fast reads."""

from importlib import import_module
from typing import TYPE_CHECKING

from procfeatures.errors import ProcFeaturesError

__all__ = [
    "Collator",
    "Preprocessor",
    "ProcFeaturesError",
    "check",
    "infer_features",
    "loader",
    "map_with_processor",
    "pack",
    "show",
    "with_format",
]

# Each name is imported from its module on first use, so that the command line does not wait for torch.
_MODULES = {
    "Collator": "collate.collator",
    "Preprocessor": "runs.preprocessor",
    "check": "checks.check",
    "infer_features": "api",
    "loader": "collate.loader",
    "map_with_processor": "api",
    "pack": "api",
    "show": "display.show",
    "with_format": "read.with_format",
}

if TYPE_CHECKING:
    from procfeatures.api import infer_features, map_with_processor, pack
    from procfeatures.checks.check import check
    from procfeatures.collate.collator import Collator
    from procfeatures.collate.loader import loader
    from procfeatures.display.show import show
    from procfeatures.read.with_format import with_format
    from procfeatures.runs.preprocessor import Preprocessor
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
