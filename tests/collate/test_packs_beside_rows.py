"""One collator, or one `check`, for packs and for rows that are not packed."""

import pytest
import torch
import transformers
from conformance import cases, tiny
from conformance.packs import rows_with_media
from datasets import Dataset, DatasetDict, concatenate_datasets, load_from_disk

from procfeatures import Collator, ProcFeaturesError, check, map_with_processor, pack, with_format

pytestmark = [pytest.mark.newest, pytest.mark.slow]


@pytest.fixture
def rows(gpt2):
    gpt2.pad_token = gpt2.eos_token
    return map_with_processor(Dataset.from_dict({"text": cases.TEXTS * 2}), gpt2, labels="all")


def test_a_collator_that_has_not_tried_the_model_refuses_packs(gpt2, rows):
    collator = Collator(rows, gpt2, model=tiny.language_model("Llama", gpt2))
    for columns in (["seq_lengths"], []):
        with pytest.raises(ProcFeaturesError, match="Make the Collator with these packs"):
            collator(list(pack(rows, 64).remove_columns(columns)))


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("knows_rows", [False, True])
def test_rows_and_packs_do_not_change_each_others_batches(gpt2, rows, share_prefixes, knows_rows, assert_same):
    model = tiny.language_model("Qwen3Moe", gpt2, output_router_logits=not share_prefixes)
    packs = pack(rows, 24, share_prefixes=share_prefixes)
    collator = Collator(DatasetDict(train=packs, test=rows) if knows_rows else packs, gpt2, model=model)
    assert_same(collator(list(rows)), Collator(rows, gpt2, model=model)(list(rows)))
    assert_same(collator(list(packs)), Collator(packs, gpt2, model=model)(list(packs)))


def test_check_takes_packs_rows_and_prompts_together(gpt2, rows):
    prompts = rows.remove_columns("labels")
    model = tiny.language_model("GPT2", gpt2)
    for splits in (
        {"train": pack(rows, 24), "test": rows},
        {"test": prompts, "train": pack(rows, 24)},
        {"train": rows, "test": prompts},
    ):
        assert check(DatasetDict(splits), gpt2, model).problems == []


@pytest.mark.parametrize("name", ["Llava", "Qwen2_5_VL"])
@pytest.mark.parametrize("order", [1, -1])
def test_packs_with_images_beside_rows(name, order, assert_same):
    processor, model, rows = rows_with_media(name)
    splits = {"train": pack(rows, 200), "test": rows}
    collator = Collator(DatasetDict(list(splits.items())[::order]), processor, model=model)
    for data in splits.values():
        assert_same(collator(list(data)), Collator(data, processor, model=model)(list(data)))


def test_llama_4_takes_packs_only_up_to_where_it_scales_attention(gpt2, rows):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 16}
    layers = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = transformers.Llama4ForCausalLM(
        transformers.Llama4TextConfig(vocab_size=len(gpt2), floor_scale=32, **sizes, **layers)
    )
    short, long = pack(rows, 31), pack(rows, 200)
    assert Collator(short, gpt2, model=model)(list(short))["input_ids"].shape[1] < 32
    with pytest.raises(ProcFeaturesError, match="Pack at most 31 tokens"):
        Collator(long, gpt2, model=model)(list(long))


def test_with_format_restores_the_guard_against_other_collators(rows, tmp_path):
    packs = pack(rows, 24)
    packs.save_to_disk(tmp_path / "packs")
    for data in (load_from_disk(tmp_path / "packs"), concatenate_datasets([packs, packs])):
        with pytest.raises(ProcFeaturesError, match="These rows are packs"):
            next(iter(torch.utils.data.DataLoader(with_format(data), collate_fn=transformers.default_data_collator)))


def test_trl_cannot_pack_packs_again(rows):
    from trl import pack_dataset

    with pytest.raises(ProcFeaturesError, match="packs already"):
        pack_dataset(pack(rows, 24).select_columns(["input_ids", "labels"]), 48)
