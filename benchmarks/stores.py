"""The same labelled images in each library's own format, and how each library reads them."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Array3D, Dataset, Features, Value, load_from_disk
from harness import OURS
from torch.utils.data import DataLoader, TensorDataset

from procfeatures import loader, with_format

SHAPE = (3, 224, 224)
BATCH = 64
TENSORDICT = "tensordict memmap"
RAM = "`TensorDataset` in RAM"
ARRAY3D = "plain `Array3D`"


def images(rows: int, dtype: str) -> np.ndarray:
    """Noise, which no store compresses. An image's label is its index."""
    random = np.random.default_rng(0)
    size = (rows, *SHAPE)
    return random.integers(256, size=size, dtype=np.uint8) if dtype == "uint8" else random.random(size, np.float32)


def pair(row: Any) -> tuple[Any, Any]:
    """The pixels and labels of any store's row or batch."""
    if isinstance(row, (tuple, list)):
        return row[0], row[1]
    return row["pixel_values"], row.get("label", row.get("labels", None))


def plain_loader(dataset: Any, **options: Any) -> Any:
    return DataLoader(dataset, BATCH, shuffle=True, **options)


@dataclass(frozen=True)
class Store:
    write: Callable[[np.ndarray, Path], None]
    open: Callable[[Path], Any]
    loader: Callable[..., Any] = plain_loader

    def folder(self, root: Path, rows: int, dtype: str) -> Path:
        return root / f"{self.write.__name__}-{rows}-{dtype}"

    def batches(self, folder: Path, **options: Any) -> Any:
        return self.loader(self.open(folder), **options)


def write_all(root: Path, rows: int, dtype: str) -> None:
    """Call this in a process of its own: LitData prints, and changes how processes start."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    pixels = images(rows, dtype)
    for store in STORES.values():
        if not store.folder(root, rows, dtype).exists():
            store.write(pixels, store.folder(root, rows, dtype))


def _write_arrow(pixels: np.ndarray, folder: Path) -> None:
    features = Features({"pixel_values": Array3D(SHAPE, pixels.dtype.name), "label": Value("int64")})
    Dataset.from_dict({"pixel_values": pixels, "label": np.arange(len(pixels))}, features).save_to_disk(folder)


def open_ours(folder: Path) -> Any:
    return with_format(load_from_disk(folder))


def our_loader(dataset: Any, **options: Any) -> Any:
    return loader(dataset, batch_size=BATCH, shuffle=True, **options)


def _open_plain(folder: Path) -> Any:
    return load_from_disk(folder).with_format("torch")


def _write_tensors(pixels: np.ndarray, folder: Path) -> None:
    folder.mkdir()
    torch.save((torch.from_numpy(pixels), torch.arange(len(pixels))), folder / "tensors.pt")


def _open_tensors(folder: Path) -> Any:
    return TensorDataset(*torch.load(folder / "tensors.pt"))


def _write_litdata(pixels: np.ndarray, folder: Path) -> None:
    import litdata

    def sample(index: int) -> dict[str, Any]:
        return {"pixel_values": torch.from_numpy(pixels[index]), "label": index}

    options: dict[str, Any] = {"num_workers": 1, "start_method": "fork", "keep_data_ordered": True, "verbose": False}
    with contextlib.redirect_stderr(None):
        litdata.optimize(sample, list(range(len(pixels))), str(folder), chunk_bytes="64MB", **options)


def _open_litdata(folder: Path) -> Any:
    import litdata

    # By default it decodes a window of rows for each one asked for, which makes random reads ten times slower.
    return litdata.StreamingDataset(str(folder), batch_decode=0)


def _litdata_loader(dataset: Any, **options: Any) -> Any:
    """LitData shuffles the chunks and the rows inside each, which is less than a full shuffle."""
    import litdata

    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, shuffle=True, **options)


def _write_tensordict(pixels: np.ndarray, folder: Path) -> None:
    from tensordict import TensorDict

    tensors = {"pixel_values": torch.from_numpy(pixels), "label": torch.arange(len(pixels))}
    TensorDict(tensors, batch_size=[len(pixels)]).memmap(str(folder))


def _open_tensordict(folder: Path) -> Any:
    from tensordict import TensorDict

    return TensorDict.load_memmap(folder)


def _tensordict_loader(dataset: Any, **options: Any) -> Any:
    return plain_loader(dataset, collate_fn=_as_is, **options)  # It gathers a whole batch by itself.


def _write_lance(pixels: np.ndarray, folder: Path) -> None:
    import lance

    flat = pa.FixedSizeListArray.from_arrays(pixels.ravel(), pixels[0].size)
    lance.write_dataset(pa.table({"pixel_values": flat, "label": np.arange(len(pixels))}), folder)


class _LanceRows:
    """One `take` for each batch, as in Lance's `SafeLanceDataset`, but giving tensors where that gives Python lists."""

    def __init__(self, folder: Path) -> None:
        import lance

        self.table = lance.dataset(folder)

    def __len__(self) -> int:
        return self.table.count_rows()

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        pixels, labels = self.__getitems__([index])
        return pixels[0], labels[0]

    def __getitems__(self, indices: Sequence[int]) -> tuple[Any, Any]:
        pixels, labels = self.table.take(indices).combine_chunks().to_batches()[0].columns
        return torch.from_dlpack(pixels.flatten()).view(-1, *SHAPE), torch.from_dlpack(labels)


def _lance_loader(dataset: Any, num_workers: int = 0, **options: Any) -> Any:
    from lance.torch.data import get_safe_loader

    return get_safe_loader(dataset, BATCH, num_workers, shuffle=True, collate_fn=_as_is, **options)


def _as_is(batch: Any) -> Any:
    return batch


PEERS = {
    "LitData": Store(_write_litdata, _open_litdata, _litdata_loader),
    TENSORDICT: Store(_write_tensordict, _open_tensordict, _tensordict_loader),
    "Lance": Store(_write_lance, _LanceRows, _lance_loader),
    ARRAY3D: Store(_write_arrow, _open_plain),
}
STORES = {OURS: Store(_write_arrow, open_ours, our_loader), RAM: Store(_write_tensors, _open_tensors), **PEERS}
