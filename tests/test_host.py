"""What procfeatures/host.py relies on. A failure here means that datasets or transformers changed underneath it."""

import inspect
import pickle

import pyarrow as pa
import pytest
import transformers
from datasets import Array2D, Dataset, Features, IterableDataset, List, Value, concatenate_datasets, load_from_disk

from procfeatures.compat import host


def numbers():
    return Dataset.from_dict({"x": [[[1, 2]], [[3, 4]], [[5, 6]]]})


def test_the_row_mapping():
    assert host.indices(numbers()) is None
    assert host.indices(numbers().select([2, 0, 1]).skip(1)).tolist() == [0, 1]


def test_the_format_attributes():
    source = numbers().with_format("torch", columns=["x"])
    twin = host.as_class(source, Dataset, type="arrow", columns=None)
    assert (host.format_columns(source), host.format_columns(twin)) == (["x"], None)
    assert isinstance(twin[0], pa.Table)
    assert (host.fingerprint(twin), source.format["type"]) == (host.fingerprint(source), "torch")
    assert (host.format_name("pt"), host.format_name("np")) == ("torch", "numpy")


def test_relabelling_copies_nothing_and_pickles_by_path(tmp_path):
    Dataset.from_dict({"x": [[[1] * 10_000]]}, Features(x=Array2D((1, 10_000), "int64"))).save_to_disk(tmp_path / "d")
    source, before = load_from_disk(tmp_path / "d"), pa.total_allocated_bytes()
    nested = host.relabel(source, Features(x=List(List(Value("int64")))), "other")
    assert pa.total_allocated_bytes() - before < 10_000
    assert len(pickle.dumps(nested)) < 10_000
    assert [type(block) for block in host.blocks(concatenate_datasets([nested, numbers()]))] == [str, pa.Table]


def test_map_hands_over_its_table():
    seen = []
    numbers().map(lambda batch: seen.append(host.table_behind(batch)), batched=True)
    assert seen[0].equals(numbers().data.table)


def test_the_stream_constructor():
    names = list(inspect.signature(IterableDataset).parameters)
    assert names == ["ex_iterable", "info", "split", "formatting", "distributed", "token_per_repo_id"]


def test_a_stream_stage_has_all_that_a_stock_one_must():
    base = host._BaseExamplesIterable
    required = [name for name, member in vars(base).items() if "NotImplementedError" in _source(member)]
    assert "shard_data_sources" in required
    for stage in (host._Encoded, host._Mapped, host._Rows):
        assert [name for name in required if getattr(stage, name) is getattr(base, name)] == []


def _source(member):
    member = getattr(member, "fget", member)
    return inspect.getsource(member) if inspect.isfunction(member) else ""


def test_a_call_leaves_its_settings_on_the_rust_tokenizer(bert):
    before = host.lasting_state(bert)
    bert(["a"], truncation=True, max_length=5)
    assert host.rust_tokenizer(bert).truncation["max_length"] == 5
    assert host.lasting_state(bert) == before
    assert '"vocab"' in before["_tokenizer"]


def test_a_tokenizer_with_its_own_call_is_not_bypassed(bert):
    class Shouting(type(bert)):
        def __call__(self, text, **options):
            return super().__call__([each.upper() for each in text], **options)

    assert host.encodes_plainly(bert)
    bert.__class__ = Shouting
    assert not host.encodes_plainly(bert)


def test_declared_options(whisper, smolvlm):
    routes, declared = host.declared_options(smolvlm)
    assert routes
    assert "truncation" in declared["text_kwargs"].__annotations__
    assert host.declared_options(whisper) == (False, {})


@pytest.mark.newest
def test_image_processors():
    assert "do_resize" in host.part_options(transformers.ViTImageProcessor())
    backends = [
        host.image_backend(cls()) for cls in (transformers.ViTImageProcessor, transformers.ViTImageProcessorPil)
    ]
    assert backends == ["torchvision", "pil"]
