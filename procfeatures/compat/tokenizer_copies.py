"""Exact copies and pickles of anything that holds a Rust tokenizer.

`tokenizers` copies and pickles through JSON, and its parser changes the last digit of many Unigram scores. Ties between
two ways of splitting a word then break differently. Python's parser is exact, so the scores go through that instead.
"""

from __future__ import annotations

import copy
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle

from procfeatures.compat.hf_processor import HFProcessor, rust_tokenizer, sampling_settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from tokenizers.models import Model

T = TypeVar("T")

# The attributes that hold the tables a tokenizer was built from. They are slow to copy and never change, so copies
# share them.
_TABLES = ("_vocab", "_vocab_scores", "_merges")
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MODEL_SETTINGS = (
    *("dropout", "alpha", "nbest_size", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"),
    *("continuing_subword_prefix", "end_of_word_suffix", "max_input_chars_per_word"),
)
_OF_THE_MODEL = "model."


def exact_copy(value: T, processor: HFProcessor, *, share_models: bool = False) -> T:
    """A deep copy of `value`, which is `processor` or holds it.

    `share_models` reuses the Rust tokenizers' models, which saves nearly all of the time. Use it only to copy a
    processor that is already our own copy: a user may later change a setting of their model, such as its dropout.
    """
    memo: dict[int, object] = {}
    for holder in tokenizers_in(processor, set()):
        memo.update({id(table): table for table in map(vars(holder).get, _TABLES) if table is not None})
        backend: Any = rust_tokenizer(holder)
        model = backend.model if share_models else _copy_model(backend.model)
        # A step written in Python cannot be serialised to JSON. `deepcopy` then copies the tokenizer in the usual way,
        # as it does RoFormer's.
        with suppress(Exception):
            memo[id(backend)] = _assemble(model, _all_but_the_model(backend), backend.encode_special_tokens)
    return copy.deepcopy(value, memo)


def bare_backend(tokenizer: object) -> Tokenizer:
    """A Rust tokenizer that shares the model of `tokenizer`, and neither truncates nor pads."""
    backend: Any = rust_tokenizer(tokenizer)
    bare = _assemble(backend.model, _all_but_the_model(backend), encode_special_tokens=False)
    bare.no_truncation()
    bare.no_padding()
    return bare


def settings_of(part: object) -> dict[str, object]:
    """The attributes of a processor or of one of its parts, and the settings of its Rust tokenizer.

    The vocabulary and the record of its first arguments are left out, and so is what its own methods change.
    """
    backend: Any = rust_tokenizer(part)
    left_out = (*_TABLES, "init_kwargs", "deprecation_warnings", "cache", "_decode_use_source_tokenizer")
    settings = {name: value for name, value in vars(part).items() if name not in left_out}
    if backend is None:
        return settings
    settings = {name: value for name, value in settings.items() if value is not backend}
    settings |= {_OF_THE_MODEL + name: getattr(backend.model, name, None) for name in _MODEL_SETTINGS}
    settings |= {step: getattr(backend, step) for step in _STEPS}
    settings["added_tokens"] = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
    return settings


def call_settings_of(part: object) -> dict[str, object]:
    """The settings of a Rust tokenizer that transformers makes anew for each call."""
    backend = rust_tokenizer(part)
    names = ("truncation", "padding", "encode_special_tokens")
    return {} if backend is None else {name: getattr(backend, name) for name in names}


def undo_model_setting(part: object, name: str, value: object) -> None:
    """If `settings_of` has this name from a model that copies may share, give `part` its own model with that value."""
    backend: Any = rust_tokenizer(part)
    if name.startswith(_OF_THE_MODEL):
        backend.model = _copy_model(backend.model)
        setattr(backend.model, name.removeprefix(_OF_THE_MODEL), value)


def exact_pickle(value: object) -> bytes:
    """Like `cloudpickle.dumps`, but Rust tokenizers come back exactly as they were."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> object:
        from tokenizers import Tokenizer, models

        if type(value) is Tokenizer:
            return _assemble, (value.model, _all_but_the_model(value), value.encode_special_tokens)
        if type(value) is models.Unigram:
            return _unigram, (value.__getstate__(), sampling_settings(value))
        return super().reducer_override(value)


def tokenizers_in(value: object, seen: set[int]) -> Iterator[object]:
    """Every tokenizer inside `value` that has a Rust backend. A processor may hold several, under any name."""
    if id(value) in seen or isinstance(value, (type, ModuleType)):
        return
    seen.add(id(value))
    if rust_tokenizer(value) is not None:
        yield value
    if isinstance(value, dict):
        members = list(value.values())
    elif isinstance(value, (list, tuple)):
        members = list(value)
    else:
        members = [member for name, member in getattr(value, "__dict__", {}).items() if name not in _TABLES]
    for member in members:
        if not isinstance(member, (str, int, float)):
            yield from tokenizers_in(member, seen)


def _copy_model(model: Any) -> Model:
    if type(model).__name__ == "Unigram":
        return _unigram(model.__getstate__(), sampling_settings(model))
    return copy.deepcopy(model)


def _unigram(serialised: bytes, sampling: dict[str, object]) -> Model:
    from tokenizers.models import Unigram

    state = json.loads(serialised)
    model = Unigram(list(map(tuple, state["vocab"])), state["unk_id"], state["byte_fallback"])
    for name, value in sampling.items():
        setattr(model, name, value)
    return model


def _all_but_the_model(backend: Tokenizer) -> str:
    """The JSON of a tokenizer whose model has only the added tokens, so that they keep their ids."""
    from tokenizers import Tokenizer, models

    shell = Tokenizer(models.WordLevel())
    for step in _STEPS:
        setattr(shell, step, getattr(backend, step))
    if backend.padding:
        shell.enable_padding(**backend.padding)
    if backend.truncation:
        shell.enable_truncation(**backend.truncation)
    state = json.loads(shell.to_str())
    for number, token in sorted(backend.get_added_tokens_decoder().items()):
        state["added_tokens"].append({"id": number, **token.__getstate__()})
        state["model"]["vocab"][token.content] = number
    return json.dumps(state)


def _assemble(model: Model, rest: str, encode_special_tokens: bool) -> Tokenizer:
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(rest)
    backend.model = model
    backend.encode_special_tokens = encode_special_tokens
    return backend
