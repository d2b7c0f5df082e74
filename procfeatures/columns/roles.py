"""Roles: what a column means, which decides its dtypes and how it is batched."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from procfeatures.columns.dtypes import FLOATS, INTEGERS

#: The label that carries no loss.
IGNORED = -100
#: The names under which a model's `labels` are stored.
LABELS = ("labels", "label", "label_ids")
#: Columns that hold the index of a token.
TOKEN_INDICES = ("start_positions", "end_positions")
#: The lengths of a pack's documents, under the name by which TRL knows them.
DOCUMENT_LENGTHS = "seq_lengths"
#: Columns that say which tokens carry loss, under the names by which TRL and transformers know them.
LOSS_MASKS = ("completion_mask", "assistant_masks")

_IDS = "input_ids"
_TOKEN_MASKS = (
    "attention_mask",
    "decoder_attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "special_tokens_mask",
)

#: The column that gives, for each output row, the source row that it came from.
ORIGINS = "overflow_to_sample_mapping"


class RoleKind(Enum):
    # Token ids, and the columns that are padded with them.
    IDS = auto()
    ATTENTION = auto()
    POSITIONS = auto()
    #: The number of tokens in each document of a pack. It replaces `position_ids` if a trainer dropped those.
    DOCUMENTS = auto()
    #: Any other input with a value for each token.
    PER_TOKEN = auto()
    #: A label for each token.
    TOKEN_LABELS = auto()
    #: A copy of the ids, which a causal model learns to predict from the tokens before.
    NEXT_TOKENS = auto()
    TOKEN_INDEX = auto()

    # Labels with a length of their own.
    #: The tokens of another text: a translation or a transcript.
    TEXT = auto()
    #: A spectrogram to generate.
    FRAMES = auto()
    #: Integers whose meaning only the user's own model knows.
    SEQUENCE = auto()

    # Labels that are never padded.
    #: One class, or one for each of several heads.
    CLASSES = auto()
    #: The name of a class, or of each of several. The model's `label2id` numbers them.
    CLASS_NAMES = auto()
    #: Numbers to regress, or a 0 or 1 for each class.
    SCORES = auto()

    #: Labels that are located on an image and are padded with it, such as boxes and masks. Their `Target` batches them.
    TARGET = auto()

    #: The media of a pack's documents, and what goes with them. They are batched as those of single rows would be.
    BY_DOCUMENT = auto()
    #: Batched as the processor does it, or else stacked.
    OTHER = auto()
    #: No model takes it.
    LEFT_OUT = auto()


class Group(NamedTuple):
    """The columns of one text. "anchor_input_ids" makes a group with the prefix "anchor_"."""

    prefix: str = ""
    suffix: str = ""

    @property
    def ids(self) -> str:
        return self.column(_IDS)

    def column(self, base: str) -> str:
        return self.prefix + base + self.suffix

    def base(self, column: str) -> str:
        return column.removeprefix(self.prefix).removesuffix(self.suffix)


MAIN = Group()
DECODER = Group("decoder_")


@dataclass(frozen=True)
class Role:
    kind: RoleKind
    #: The group of token columns that this column is padded along with, if any.
    group: Group | None = None
    #: What a `PER_TOKEN` column is padded with. For boxes it is a box.
    fill: int | tuple[int, ...] = 0
    #: For a `TARGET`, the name of its class.
    target: str = ""


def groups_in(columns: Iterable[str]) -> list[Group]:
    """The groups that have ids among `columns`, those with the longest names first."""
    parts = [column.partition(_IDS) for column in columns if _IDS in column]
    return sorted((Group(prefix, suffix) for prefix, _, suffix in parts), key=lambda group: -len(group.ids))


def group_of(column: str, groups: Iterable[Group]) -> Group | None:
    """The first group that a column could belong to by its name."""
    return next((group for group in groups if group.column(group.base(column)) == column), None)


def media_in(columns: Iterable[str]) -> list[str]:
    """The columns that hold processed images, videos or audio."""
    return [name for name in columns if name.startswith(("pixel_values", "input_features", "input_values"))]


def is_labels(name: str) -> bool:
    return name in LABELS or name.endswith(("labels", "label_ids"))


class Dtypes(NamedTuple):
    stored: str
    read: str
    #: The name of the role that decided the dtypes, for display. Empty if no role did.
    why: str = ""


def dtypes_of(path: str, dtype: str) -> Dtypes:
    """The stored and read dtypes of a column that was produced in `dtype`.

    If these rules change, datasets saved before the change can no longer be concatenated with new ones.
    """
    name = path.rpartition(".")[2]
    if dtype in INTEGERS and name in (_IDS, "decoder_input_ids", "position_ids"):
        return Dtypes("int32", "int64", "token ids")
    if dtype in INTEGERS and name in _TOKEN_MASKS:
        return Dtypes("int8", "int64", "token mask")
    if dtype in INTEGERS and name in (*LABELS, "class_labels", *TOKEN_INDICES):
        return Dtypes(dtype, "int64", "labels")
    if dtype in FLOATS and name in ("input_values", "input_features"):
        return Dtypes(dtype, "float32", "audio")
    return Dtypes(dtype, dtype)
