"""`labels=` for a model such as T5, whose encoder reads the prompt and whose decoder learns the completion."""

from contextlib import suppress

from datasets import Features

from procfeatures.chat.formats import uses_template
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping
from procfeatures.processor import Processor


def is_encoder_decoder(processor: Processor) -> bool:
    """Ask the configuration that was saved with the tokenizer, or else that of the model its class is named after."""
    from transformers import CONFIG_MAPPING, PretrainedConfig

    tokenizer = processor.original
    if not processor.is_tokenizer:
        return False
    saved: dict = {}
    if tokenizer.name_or_path:
        with suppress(OSError, ValueError):  # A tokenizer may be saved without its model.
            saved = PretrainedConfig.get_config_dict(tokenizer.name_or_path, local_files_only=True)[0]
    if "is_encoder_decoder" in saved:
        return bool(saved["is_encoder_decoder"])
    model_type = saved.get("model_type", type(tokenizer).__module__.split(".")[-2:][0])
    return model_type in CONFIG_MAPPING and CONFIG_MAPPING[model_type]().is_encoder_decoder


def as_target_text(processor: Processor, mapping: ColumnMapping, features: Features) -> ColumnMapping:
    if uses_template(mapping, features) or mapping.keys() != {"prompt", "completion"}:
        raise ProcFeaturesError(
            f"{processor.name} is for an encoder-decoder, which reads one text and learns another, and the row has "
            f"{[column for columns in mapping.values() for column in columns]}. Make a column of strings "
            "for each, and name them, as in "
            'inputs={"text": "source", "text_target": "target"}, without labels=. Or list the other columns in ignore=.'
        )
    return {"text": mapping["prompt"], "text_target": mapping["completion"]}
