"""Decides what becomes of each column in a pack, and refuses the columns that cannot be packed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from datasets import Audio, Features, Image, List, Value, Video

from procfeatures.collate.data_sample import is_numeric
from procfeatures.columns.compact import expanded
from procfeatures.columns.features import innermost
from procfeatures.columns.packs import by_document_feature, is_by_document
from procfeatures.columns.read_dtypes import with_read_dtypes
from procfeatures.columns.roles import DOCUMENT_LENGTHS, LABELS, LOSS_MASKS, TOKEN_INDICES, media_in
from procfeatures.columns.shapes import loosen, rank_of
from procfeatures.columns.views import tensor_leaf
from procfeatures.errors import ProcFeaturesError, logger

# These columns describe a row's padding and documents, so they are not copied into the packs.
_REMADE = ("attention_mask", "position_ids", DOCUMENT_LENGTHS)
_PER_TOKEN = ("input_ids", "token_type_ids", "mm_token_type_ids", *LABELS, *LOSS_MASKS, *_REMADE)


@dataclass(frozen=True)
class PackColumns:
    #: The source's columns that must have a value for each token.
    per_token: tuple[str, ...]
    #: Images, audio, video and the numbers that go with them. They stay whole, with an entry for each row of a pack.
    by_document: tuple[str, ...]

    @classmethod
    def of(cls, stored: Features, follows_tokens: Callable[[str], bool], share_prefixes: bool) -> PackColumns:
        """`follows_tokens` says whether a column of lists is as long as the ids in every row."""
        features = expanded(stored)
        if tensor_leaf(features.get("input_ids")) is None or rank_of(features["input_ids"]) != 1:
            raise ProcFeaturesError(
                "pack needs a column 'input_ids' with a list of tokens in each row, and the columns are "
                f"{list(features)}. Make it with map_with_processor."
            )
        media = media_in(features)
        per_token: list[str] = []
        by_document: list[str] = []
        left_out: list[str] = []
        for name, feature in features.items():
            _check_column(name, features)
            is_vector = tensor_leaf(feature) is not None and rank_of(feature) > 0
            is_own = name not in media and feature == stored[name]
            if name == DOCUMENT_LENGTHS:
                continue
            if is_vector and (not media or name in _PER_TOKEN or (is_own and follows_tokens(name))):
                per_token.append(name)
            elif media and tensor_leaf(feature) is not None and name not in LABELS:
                by_document.append(name)
            else:
                left_out.append(name)
        if left_out:
            logger.info("The packs leave out %s, which describe single rows.", ", ".join(left_out))
        if media and "position_ids" in per_token:
            per_token.remove("position_ids")  # Each row with media is one document.
        if share_prefixes:
            _check_can_share(per_token, media)
        return cls(tuple(per_token), tuple(by_document))

    @property
    def kept(self) -> tuple[str, ...]:
        return tuple(name for name in self.per_token if name not in _REMADE)

    def features(self, stored: Features, share_prefixes: bool) -> Features:
        """The features of the packs."""
        made = {name: List(loosen(stored[name]).feature) for name in self.kept}
        for name in made.keys() & {*LABELS, *(["input_ids"] if share_prefixes else [])}:
            if innermost(made[name]).dtype.startswith(("bool", "uint")):  # They cannot hold a negative number.
                made[name] = List(Value("int64"))
        made |= {"position_ids": List(Value("int32")), DOCUMENT_LENGTHS: List(Value("int32"))}
        whole = {name: by_document_feature(stored[name]) for name in self.by_document}
        return Features({**with_read_dtypes(Features(made), {}), **whole})


def _check_column(name: str, features: Features) -> None:
    feature = features[name]
    is_vector = tensor_leaf(feature) is not None and rank_of(feature) > 0
    if is_by_document(feature) or (name == DOCUMENT_LENGTHS and is_vector and "position_ids" not in features):
        raise ProcFeaturesError(f"These rows are packs already, as column {name!r} shows. Pack their source instead.")
    if name == "cross_attention_mask":
        raise ProcFeaturesError(
            "Column 'cross_attention_mask' is for a model that attends to a row's images from outside its tokens, so "
            "it cannot keep the rows of a pack apart. Pad with Collator instead."
        )
    is_unprocessed = isinstance(innermost(feature), (Image, Audio, Video))
    is_row_label = name in TOKEN_INDICES or (
        name in LABELS and not is_vector and (name == "labels" or "labels" not in features)
    )
    has_extra_axes = name in _REMADE and is_vector and rank_of(feature) > 1
    is_second_text = name != "input_ids" and "input_ids" in name
    if is_unprocessed or has_extra_axes or (is_numeric(feature) and (is_row_label or is_second_text)):
        raise ProcFeaturesError(
            f"Column {name!r} belongs to a whole row and not to its tokens, so it cannot follow them into a pack. "
            f"If the model does not need it, drop it with remove_columns({name!r}); otherwise pad with Collator."
        )


def _check_can_share(per_token: list[str], media: list[str]) -> None:
    if media:
        raise ProcFeaturesError(
            f"share_prefixes=True compares ids, and equal placeholders may stand for different values of column "
            f"{media[0]!r}. Pack rows with media without it."
        )
    if not set(LABELS) & set(per_token):
        raise ProcFeaturesError(
            "share_prefixes=True shares the tokens before each row's first label, and there is no column 'labels'. Map "
            'with labels="assistant" or labels="completion".'
        )
