"""Copying the user's processor, and refusing a tokenizer whose added tokens no copy would find in the same way."""

from typing import Any

from procfeatures.compat.hf_processor import HFProcessor, rust_tokenizer
from procfeatures.compat.tokenizer_copies import exact_copy, tokenizers_in
from procfeatures.errors import ProcFeaturesError


def private_processor(original: HFProcessor, share_models: bool = False) -> HFProcessor:
    """An exact copy. `share_models` is as for `exact_copy`."""
    copied = exact_copy(original, original, share_models=share_models)
    for theirs, ours in zip(tokenizers_in(original, set()), tokenizers_in(copied, set()), strict=False):
        _check_added_tokens(rust_tokenizer(theirs), rust_tokenizer(ours))
    return copied


def _check_added_tokens(backend: Any, copied: Any) -> None:
    """Refuse added tokens that a copy, or the saved tokenizer, would not find as this object does."""
    if backend.normalizer is None:
        return
    added = [token for _, token in sorted(backend.get_added_tokens_decoder().items()) if token.normalized]
    contents = [token.content for token in added if not (token.special and backend.encode_special_tokens)]
    by_form: dict[str, str] = {}
    for content in contents:
        form = backend.normalizer.normalize_str(content)
        if form and by_form.setdefault(form, content) != content:
            raise ProcFeaturesError(
                f"The added tokens {by_form[form]!r} and {content!r} are both {form!r} once normalized, so the "
                "tokenizer picks one of their ids at random each time it is loaded. Add only one of them, or add them "
                "as AddedToken(..., normalized=False)."
            )
    # A tokenizer looks for an added token as it was normalized when it was added.
    for content in by_form.values():
        if backend.encode(content).ids != copied.encode(content).ids:
            raise ProcFeaturesError(
                f"The tokenizer's normalizer was changed after {content!r} was added, so the tokenizer no longer "
                "finds that token, but will once it is saved and loaded. The model would be used on other ids than it "
                "was trained on. Change the normalizer before add_tokens, or save the tokenizer and load it again."
            )
