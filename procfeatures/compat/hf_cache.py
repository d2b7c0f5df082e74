"""Where datasets keeps its cache, found without importing it, which takes seconds. A test pins the rule."""

import os
import sys
from pathlib import Path


def datasets_cache() -> Path:
    if (config := sys.modules.get("datasets.config")) is not None:  # A program may have changed the setting.
        return Path(config.HF_DATASETS_CACHE)
    home = os.environ.get("HF_HOME", Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    return Path(os.environ.get("HF_DATASETS_CACHE", Path(home, "datasets")))
