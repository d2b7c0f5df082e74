"""`TokenColumns`: a tokenizer's outputs as flat arrays, which become Arrow columns only if those are needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa

from procfeatures.columns.shapes import Axis, Spec


@dataclass(frozen=True)
class TokenColumns:
    #: For each output: an integer for each token of all rows.
    values: Mapping[str, np.ndarray]
    #: The number of tokens in each row.
    lengths: list[int]

    @cached_property
    def in_arrow(self) -> Mapping[str, tuple[pa.Array, Spec]]:
        spec = Axis(self.lengths[0] if len(set(self.lengths)) == 1 else None, "int64")
        bounds = pa.array(list(accumulate(self.lengths, initial=0)), pa.int32())
        return {name: (pa.ListArray.from_arrays(bounds, pa.array(each)), spec) for name, each in self.values.items()}
