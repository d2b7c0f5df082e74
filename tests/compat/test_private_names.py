"""What procfeatures/compat relies on. A failure here means that datasets or transformers changed underneath it."""

import inspect
import pickle

import accelerate
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from datasets import Array2D, Dataset, Features, IterableDataset, List, Value, concatenate_datasets, load_from_disk

from procfeatures.compat import hf_dataset, hf_model, hf_processor, hf_stream
from procfeatures.compat.tensors import as_tensor


def numbers():
    return Dataset.from_dict({"x": [[[1, 2]], [[3, 4]], [[5, 6]]]})


def test_the_row_mapping():
    assert hf_dataset.indices(numbers()) is None
    assert hf_dataset.indices(numbers().select([2, 0, 1]).skip(1)).tolist() == [0, 1]


def test_the_format_attributes():
    source = numbers().with_format("torch", columns=["x"])
    twin = hf_dataset.as_class(source, Dataset, type="arrow", columns=None)
    assert (hf_dataset.format_columns(source), hf_dataset.format_columns(twin)) == (["x"], None)
    assert isinstance(twin[0], pa.Table)
    assert (hf_dataset.fingerprint(twin), source.format["type"]) == (hf_dataset.fingerprint(source), "torch")
    assert (hf_dataset.format_name("pt"), hf_dataset.format_name("np")) == ("torch", "numpy")


def test_relabelling_copies_nothing_and_pickles_by_path(tmp_path):
    Dataset.from_dict({"x": [[[1] * 10_000]]}, Features(x=Array2D((1, 10_000), "int64"))).save_to_disk(tmp_path / "d")
    source, before = load_from_disk(tmp_path / "d"), pa.total_allocated_bytes()
    nested = hf_dataset.relabel(source, Features(x=List(List(Value("int64")))), "other")
    assert pa.total_allocated_bytes() - before < 10_000
    assert len(pickle.dumps(nested)) < 10_000
    blocks = hf_dataset.blocks(concatenate_datasets([nested, numbers()]))
    assert [hasattr(block, "path") for block in blocks] == [True, False]
    assert [name for name, *_ in blocks[0].replays][-1] in ("cast", "replace_schema_metadata")


def test_map_hands_over_its_table():
    seen = []
    numbers().map(lambda batch: seen.append(hf_dataset.table_behind(batch)), batched=True)
    assert seen[0].equals(numbers().data.table)


def test_the_stream_constructor():
    names = list(inspect.signature(IterableDataset).parameters)
    assert names == ["ex_iterable", "info", "split", "formatting", "distributed", "token_per_repo_id"]


def test_a_stream_stage_has_all_that_a_stock_one_must():
    base = hf_stream._BaseExamplesIterable
    required = [name for name, member in vars(base).items() if "NotImplementedError" in _source(member)]
    assert "shard_data_sources" in required
    for stage in (hf_stream._Encoded, hf_stream._Mapped, hf_stream._Rows):
        assert [name for name in required if getattr(stage, name) is getattr(base, name)] == []


def _source(member):
    member = getattr(member, "fget", member)
    return inspect.getsource(member) if inspect.isfunction(member) else ""


def test_a_call_leaves_its_settings_on_the_rust_tokenizer(bert):
    before = hf_processor.lasting_state(bert)
    bert(["a"], truncation=True, max_length=5)
    assert hf_processor.rust_tokenizer(bert).truncation["max_length"] == 5
    assert hf_processor.lasting_state(bert) == before
    assert '"vocab"' in before["_tokenizer"]


def test_a_tokenizer_with_its_own_call_is_not_bypassed(bert):
    class Shouting(type(bert)):
        def __call__(self, text, **options):
            return super().__call__([each.upper() for each in text], **options)

    assert hf_processor.encodes_plainly(bert)
    bert.__class__ = Shouting
    assert not hf_processor.encodes_plainly(bert)


def test_declared_kwargs(whisper, smolvlm):
    routes, declared = hf_processor.declared_kwargs(smolvlm)
    assert routes
    assert "truncation" in declared["text_kwargs"].__annotations__
    assert hf_processor.declared_kwargs(whisper) == (False, {})


@pytest.mark.newest
def test_image_processors():
    assert "do_resize" in hf_processor.part_kwargs(transformers.ViTImageProcessor())
    backends = [
        hf_processor.image_backend(cls()) for cls in (transformers.ViTImageProcessor, transformers.ViTImageProcessorPil)
    ]
    assert backends == ["torchvision", "pil"]


def test_a_templates_variables():
    assert hf_processor.template_variables("{% set a = 1 %}{% generation %}{{ a ~ b }}{% endgeneration %}") == {"b"}


def test_what_a_model_knows_of_itself():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    convolutions = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10]}
    model = transformers.Wav2Vec2Model(
        transformers.Wav2Vec2Config(**sizes, **convolutions, attn_implementation="eager")
    )
    assert hf_processor.attention_of(model.config) == "eager"
    assert hf_processor.ctc_frames(model)(np.array([100])) == [model(torch.zeros(1, 100))[0].shape[1]]


def test_whispers_languages():
    assert [hf_processor.whisper_languages()[name] for name in ("de", "german", "castilian")] == ["de", "de", "es"]


@pytest.mark.newest
def test_the_direct_call_of_an_image_processor(make_image):
    processor, photo = transformers.ViTImageProcessor(), make_image(20, 30)
    (direct,) = hf_processor.direct_call(processor, photo, {"do_resize": False}, lambda plain: plain)(
        [as_tensor(photo)]
    )
    assert torch.equal(direct["pixel_values"], processor(photo, do_resize=False, return_tensors="pt")["pixel_values"])


@pytest.mark.newest
def test_the_frames_that_a_video_processor_samples():
    found = hf_processor.sampled_frames(
        transformers.VideoMAEVideoProcessor(), {"total_num_frames": 8}, {"num_frames": 2}
    )
    assert found.tolist() == [0, 4]


def test_wrappers_and_settings_of_models():
    model = torch.nn.Linear(2, 2)
    assert (
        hf_model.wrapped_module(torch.compile(model)) is hf_model.wrapped_module(torch.nn.DataParallel(model)) is model
    )
    assert hf_model.wrapped_module(model) is None
    assert not hf_model.is_offloaded(model)
    assert hf_model.is_offloaded(accelerate.cpu_offload(model, torch.device("cpu")))
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1)
    hf_model.set_attention(config, "eager")
    assert hf_processor.attention_of(transformers.GPT2LMHeadModel(config).config) == "eager"
    assert hf_model.continues_positions(transformers.GPT2LMHeadModel) == (int(transformers.__version__[0]) > 4)
