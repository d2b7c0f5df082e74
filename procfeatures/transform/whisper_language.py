"""The default call for Whisper: each transcript starts with the tokens for its language, task and timestamps."""

from __future__ import annotations

import re
from typing import Any

from datasets import ClassLabel, Features

from procfeatures.compat import hf_processor
from procfeatures.compat.tokenizer_copies import exact_copy
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping
from procfeatures.modalities.ignored import or_ignore
from procfeatures.options import Options
from procfeatures.processor import Processor
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.processor_call import ProcessorCall

# Standard codes and names of languages for which Whisper uses a different one.
_ALIASES = {"jv": "jw", "nb": "no", "fil": "tl", "filipino": "tl", "cmn": "zh"}
# What may follow the language, as in "pt-BR", "English (US)" and "Mandarin Chinese".
_QUALIFIER = re.compile(r"[-_].*| ?\(.*| chinese$")
_ENGLISH_ONLY_EOS = 50256  # English-only checkpoints have GPT-2's vocabulary, and no language tokens.
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


def needs_prefix(processor: Processor, mapping: ColumnMapping) -> bool:
    """Whether the call is for Whisper's transcripts, and the tokenizer is to put its prefix before them."""
    if not hasattr(processor.tokenizer, "set_prefix_tokens") or "text" not in mapping:
        return False
    adds_prefix = processor.kwargs["text"].get("add_special_tokens", True)
    return "language" in mapping or ("audio" in mapping and adds_prefix)


class WhisperCall(ProcessorCall):
    def __init__(self, inputs: Inputs, options: Options) -> None:
        # Use a copy, because the prefix is set on the tokenizer and the splits share it.
        super().__init__(exact_copy(inputs, inputs.processor.original, share_models=True), options)
        tokenizer: Any = self.processor.tokenizer
        self.column = inputs.mapping["language"][0] if "language" in inputs.mapping else None
        self.vectorised = False
        self._is_multilingual = tokenizer.eos_token_id != _ENGLISH_ONLY_EOS
        self._always_has_timestamps = tokenizer.predict_timestamps
        self._prefix: tuple | None = None
        if self._is_multilingual and self.column is None and tokenizer.language is None:
            raise ProcFeaturesError(
                "This Whisper checkpoint is multilingual, and generation starts from a language token that the labels "
                'would lack. Load the processor with language="en" or another language, or add a column "language".'
            )
        if self._is_multilingual and self.column is None:
            own = hf_processor.whisper_languages().get(tokenizer.language.lower())
            if own is not None and not self._has_token(f"<|{own}|>"):
                raise ProcFeaturesError(f"{_lacks_token(own)}. Load the processor with a related language=.")

    def consumed(self) -> set[str]:
        return super().consumed() - {self.column}  # Keep the column, for evaluating each language.

    def _process_row(self, row: dict[str, object]) -> dict[str, object]:
        tokenizer: Any = self.processor.tokenizer
        code = None if self.column is None else self._language_code(row.pop("language", None), self.inputs.features)
        if not self._is_multilingual and code not in (None, "en"):
            reason = f"this checkpoint knows only English, and the row is in {code!r}. Use a multilingual one"
            raise BadInput(f"{reason}, {or_ignore(str(self.column))}", self.column, blames_option=True)
        has_timestamps = self._has_timestamps(str(row.get("text"))) or self._always_has_timestamps
        if (code, has_timestamps) != self._prefix:
            task = tokenizer.task or "transcribe"
            tokenizer.set_prefix_tokens(
                *((code, task) if self._is_multilingual else ()), predict_timestamps=has_timestamps
            )
            self._prefix = code, has_timestamps
        return super()._process_row(row)

    def _has_timestamps(self, text: str) -> bool:
        timestamps = _TIMESTAMP.findall(text)
        for timestamp in timestamps:
            if not self._has_token(timestamp):
                raise BadInput(
                    f"expected timestamps from <|0.00|> to <|30.00|> in steps of 0.02, found {timestamp}, which would "
                    "be learnt as text. Round it",
                    self.inputs.mapping["text"][0],
                )
        return bool(timestamps)

    def _language_code(self, value: object, features: Features) -> str:
        feature = features[self.column]
        name = feature.int2str(value) if isinstance(feature, ClassLabel) and isinstance(value, int) else str(value)
        name = name.strip().lower()
        codes = hf_processor.whisper_languages()
        fix = f'To give all rows one language, load the processor with language= and pass ignore="{self.column}"'
        spellings = [_ALIASES.get(spelling, spelling) for spelling in (name, _QUALIFIER.sub("", name))]
        code = next((codes[spelling] for spelling in spellings if spelling in codes), None)
        if code is None:
            raise BadInput(
                f'expected one of Whisper\'s languages, such as "de" or "German", found {value!r}. {fix}', self.column
            )
        if self._is_multilingual and not self._has_token(f"<|{code}|>"):
            raise BadInput(f"{_lacks_token(code)}. {fix}", self.column)
        return code

    def _has_token(self, token: str) -> bool:
        tokenizer: Any = self.processor.tokenizer
        return tokenizer.convert_tokens_to_ids(token) not in (None, tokenizer.unk_token_id)


def _lacks_token(code: str) -> str:
    """The tokenizer finds a language's token by counting, and would take whichever token is in that place."""
    return f"Whisper's token <|{code}|> is not in this checkpoint's vocabulary"
