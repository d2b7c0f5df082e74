"""What a model is held to. Each judge gets the model, a batch, and that batch's rows as stored without padding.

The rows go to the model by themselves, with a batch axis and nothing of `Collator`'s.
"""

from contextvars import ContextVar

import torch
from torch.nn.functional import cross_entropy, interpolate

_WHISPER_START = 50258
#: The relative error that rounding may cause in the model's dtype.
TOLERANCE = ContextVar("tolerance", default=2e-4)


def _close(found, expected, what):
    assert found.shape == expected.shape, f"{what}: {tuple(found.shape)} in the batch, {tuple(expected.shape)} alone"
    error = float((found.float() - expected.float()).abs().max() / expected.abs().max().clamp(min=1e-6))
    assert error < TOLERANCE.get(), f"{what}: off by {error:.2g} of their size"


def _alone(row):
    row = {"labels" if name == "label" else name: value for name, value in row.items()}
    row = {name: _stacked(value) for name, value in row.items()}
    # The first axis of these is that of the images.
    flat = ("pixel_values", "image_grid_thw") if "image_grid_thw" in row else ()
    flat = ("pixel_values",) if not flat and "input_ids" in row and "bbox" not in row and _is_llava(row) else flat
    return {name: value if name in flat else value[None] for name, value in row.items()}


def _is_llava(row):
    return "pixel_values" in row and row["pixel_values"].ndim == 4


def _stacked(value):
    if not isinstance(value, list):
        return value
    return torch.nn.utils.rnn.pad_sequence(value, batch_first=True)  # choices, whose masks hide the zeros


def _per_token(model, batch, rows, count, places, prepare=_alone):
    """The logits at each row's `places` and the summed loss are those of the row alone."""
    outputs, total = model(**batch), 0
    for number, row in enumerate(map(prepare, rows)):
        alone, real = model(**row), places[number]
        found = outputs.logits[number, : len(real)][real]
        _close(found, alone.logits[0, : row["labels"].shape[1]], f"logits of row {number}")
        total += alone.loss * count(row["labels"])
    expected = sum(count(prepare(row)["labels"]) for row in rows)
    assert count(batch["labels"]) == expected, f"{count(batch['labels'])} tokens carry loss, and {expected} alone"
    _close(outputs.loss * expected, total, "summed losses")


def _counted(labels):
    return int((labels != -100).sum())


def next_tokens(model, batch, rows):
    _per_token(model, batch, rows, lambda labels: _counted(labels[:, 1:]), batch["attention_mask"] != 0)


def tokens(model, batch, rows):
    _per_token(model, batch, rows, _counted, batch["attention_mask"] != 0)


def texts(model, batch, rows):
    def prepare(row):
        return _alone({**row, "labels": row["labels"][int(row["labels"][0] == _WHISPER_START) :]})

    _per_token(model, batch, rows, _counted, batch["labels"] != -100, prepare)


def documents(model, batch, rows):
    outputs, total, count = model(**batch), 0, 0
    for number, row in enumerate(rows):
        starts = (row["position_ids"] == 0).nonzero().flatten().tolist()
        for start, ids in zip(starts, row["input_ids"].tensor_split(starts[1:]), strict=True):
            alone = model(ids[None], labels=ids[None])
            _close(outputs.logits[number, start : start + len(ids)], alone.logits[0], f"logits of row {number}")
            total, count = total + alone.loss * (len(ids) - 1), count + len(ids) - 1
    _close(outputs.loss * count, total, "summed losses")


def losses(model, batch, rows):
    """For a model whose logits do not line up with the batch, such as one with virtual tokens."""
    counts = [_counted(row["labels"][1:]) for row in rows]
    alone = []
    for row in map(_alone, rows):
        row["labels"] = row["labels"].index_fill(1, torch.tensor(0), -100)
        alone.append(model(**row).loss)
    batch = {**batch, "labels": batch["labels"].index_fill(1, torch.tensor(0), -100)}
    total = sum(loss * count for loss, count in zip(alone, counts, strict=True))
    _close(model(**batch).loss * sum(counts), total, "summed losses")


def pairs(model, batch, rows):
    """Each text's embedding is the one that it has alone, in the form that the model was trained on."""
    outputs = model(**batch)
    assert outputs.loss.isfinite()
    for number, row in enumerate(rows):
        ids = row["input_ids"]
        if model.config.model_type == "siglip":
            ids = torch.nn.functional.pad(ids, (0, 64 - len(ids)), value=1)
        alone = model(input_ids=ids[None], pixel_values=row["pixel_values"][None])
        _close(outputs.text_embeds[number], alone.text_embeds[0], f"the embedding of text {number}")


def rows(model, batch, rows):
    def prepare(row):
        row = _alone(row)
        return {**row, "labels": row["labels"].float() if row["labels"].ndim == 2 else row["labels"].long()}

    outputs, alone = model(**batch), [model(**prepare(row)) for row in rows]
    _close(outputs.logits, torch.cat([each.logits for each in alone]), "logits")
    _close(outputs.loss * len(rows), sum(each.loss for each in alone), "summed losses")


def spans(model, batch, rows):
    """The loss is a softmax over all places, padding included, so only the logits that are pointed at can agree."""
    outputs = model(**batch)
    for number, row in enumerate(rows):
        alone = model(**_alone(row))
        for end in ("start", "end"):
            found = outputs[f"{end}_logits"][number, batch[f"{end}_positions"][number]]
            _close(found, alone[f"{end}_logits"][0, row[f"{end}_positions"]], f"{end} logits of row {number}")


def ctc(model, batch, rows):
    outputs, alone = model(**batch), [model(**_alone(row)) for row in rows]
    for number, each in enumerate(alone):
        _close(outputs.logits[number, : each.logits.shape[1]], each.logits[0], f"logits of row {number}")
    _close(outputs.loss, sum(each.loss for each in alone), "summed losses")


def transcripts(model, batch, rows):
    """For a model that hears the padding: the loss is that of its logits on the rows' own labels."""
    outputs, labels = model(**batch), [row["labels"] for row in rows]
    scores = outputs.logits.float().log_softmax(-1).transpose(0, 1)
    lengths = [len(scores)] * len(rows), list(map(len, labels))
    _close(outputs.loss, torch.nn.functional.ctc_loss(scores, torch.cat(labels), *lengths, reduction="sum"), "losses")


def frames(model, batch, rows):
    assert model(**batch).loss.isfinite()
    for labels, row in zip(batch["labels"], rows, strict=True):
        assert torch.equal(labels[: len(row["labels"])], row["labels"]), "the frames moved"
        assert (labels[len(row["labels"]) :] == -100).all(), "padded frames carry loss"


def maps(model, batch, rows):
    outputs = model(**batch)
    scores = interpolate(outputs.logits, batch["pixel_values"].shape[-2:], mode="bilinear")
    losses = []
    for each, row in zip(scores, rows, strict=True):
        height, width = row["labels"].shape
        losses.append(cross_entropy(each[None, :, :height, :width], row["labels"][None], reduction="none").flatten())
    _close(outputs.loss, torch.cat(losses).mean(), "losses of the images' own pixels")


def masks(model, batch, rows):
    for found, row in zip(batch["mask_labels"], rows, strict=True):
        assert found.shape[1:] == batch["pixel_values"].shape[2:], f"masks of {tuple(found.shape[1:])}"
        expected = torch.zeros_like(found)
        expected[:, : row["mask_labels"].shape[1], : row["mask_labels"].shape[2]] = row["mask_labels"]
        assert torch.equal(found, expected), "the masks cover other pixels"
    assert model(**batch).loss > 0


def boxes(model, batch, rows):
    image_frame = predicts_within_the_image(model)
    for found, row in zip(batch["labels"], rows, strict=True):
        own = torch.tensor(row["pixel_values"].shape[:0:-1] * 2)
        frame = own if image_frame else torch.tensor(batch["pixel_values"].shape[:1:-1] * 2)
        assert "size" not in found or found["size"].tolist() == frame.tolist()[1::-1], (
            f"the size is {found['size'].tolist()}"
        )
        if len(found["boxes"]):
            _close(found["boxes"] * frame, row["labels"]["boxes"] * own, "boxes in pixels")
    assert model(**batch, **_prompt(model, len(rows))).loss.isfinite()


def predicts_within_the_image(model):
    """A model places boxes within the image if it uses the mask, which alone says where the image ends."""
    pixels = torch.randn((1, 3, 128, 256), generator=torch.Generator().manual_seed(0))
    whole, half = torch.ones(2, 1, 128, 256, dtype=torch.int64)
    half[..., 128:] = 0
    found = [model(pixel_values=pixels, pixel_mask=mask, **_prompt(model, 1)) for mask in (whole, half)]
    return not torch.equal(found[0].logits, found[1].logits)


def _prompt(model, count):
    return (
        {"input_ids": torch.tensor([[101, 4937, 1012, 3899, 1012, 102]] * count)} if "Dino" in str(type(model)) else {}
    )
