"""The default call for Whisper with a "language" column: each transcript starts with its own language's token."""

from __future__ import annotations

import re
from typing import Any

from datasets import ClassLabel, Features

from procfeatures.compat import hf_processor
from procfeatures.compat.tokenizer_copies import exact_copy
from procfeatures.errors import BadInput
from procfeatures.options import Options
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.processor_call import ProcessorCall

# Standard language codes for which Whisper uses a different code.
_ALIASES = {"jv": "jw", "nb": "no", "fil": "tl", "cmn": "zh"}
_ENGLISH_ONLY_EOS = 50256  # English-only checkpoints have GPT-2's vocabulary, and no language tokens.


class MultilingualCall(ProcessorCall):
    def __init__(self, inputs: Inputs, options: Options) -> None:
        # Use a copy, because the language is set on the tokenizer and the splits share it.
        super().__init__(exact_copy(inputs, inputs.processor.original, share_models=True), options)
        (self.column,) = inputs.mapping["language"]
        self.vectorised = False

    def consumed(self) -> set[str]:
        return super().consumed() - {self.column}  # Keep the column, for evaluating each language.

    def _process_row(self, row: dict[str, object]) -> dict[str, object]:
        tokenizer: Any = self.processor.tokenizer
        code = self._language_code(row.pop("language", None), self.inputs.features)
        if tokenizer.eos_token_id == _ENGLISH_ONLY_EOS:
            if code != "en":
                raise BadInput(
                    f"this checkpoint knows only English, and the row is in {code!r}", self.column, blames_option=True
                )
        elif tokenizer.language != code or tokenizer.task is None:
            tokenizer.set_prefix_tokens(language=code, task="transcribe" if tokenizer.task is None else None)
        return super()._process_row(row)

    def _language_code(self, value: object, features: Features) -> str:
        feature = features[self.column]
        name = feature.int2str(value) if isinstance(feature, ClassLabel) and isinstance(value, int) else str(value)
        name = name.strip().lower()
        codes = hf_processor.whisper_languages()
        for spelling in (name, re.split("[-_]", name)[0]):  # "pt-BR" is Portuguese.
            if (known := _ALIASES.get(spelling, spelling)) in codes:
                return codes[known]
        raise BadInput(f'expected one of Whisper\'s languages, such as "de" or "German", found {value!r}', self.column)
