"""Batches of prompts, loss masks and prefixed columns, and a collator that serves requests."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from conformance import cases, judges, tiny
from datasets import Dataset, DatasetDict

from procfeatures import Collator, ProcFeaturesError, check, map_with_processor, pack
from procfeatures.collate.model_profile import ModelProfile

pytestmark = pytest.mark.slow

PADDED = {"padding": "max_length", "max_length": 60}


def questions(tokenizer, **options):
    messages = [[{"role": "user", "content": text}] for text in cases.TEXTS]
    source = Dataset.from_dict({"messages": messages, "difficulty": [1, 2, 3], "label": [0, 1, 0]})
    return map_with_processor(source, tokenizer, processor_kwargs={"add_generation_prompt": True, **options})


def generated(model, **batch):
    return model.generate(**batch, max_new_tokens=4, min_new_tokens=4, do_sample=False)[:, -4:]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_batch_of_prompts_generates_what_each_does_alone(smollm, name, assert_same):
    model = tiny.model(name, smollm)
    alone = torch.cat([generated(model, input_ids=ids[None]) for ids in questions(smollm)["input_ids"]])
    for data in (questions(smollm), questions(smollm, **PADDED), questions(smollm, return_attention_mask=False)):
        for given in (None, model):
            assert_same(generated(model, **Collator(data, smollm, model=given)(list(data))), alone)
    assert "left out of batches: difficulty, label" in str(check(data, smollm))


@pytest.mark.newest
@torch.no_grad()
def test_a_forward_pass_on_prompts_is_right_too_and_needs_no_pad_token(gpt2):
    model = tiny.model("GPT2LMHeadModel", gpt2)
    data = map_with_processor(Dataset.from_dict({"text": cases.TEXTS}), gpt2)
    together = model(**Collator(data, gpt2, model=model)(list(data))).logits[:, -1]
    alone = torch.cat([model(ids[None]).logits[:, -1] for ids in data["input_ids"]])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)


def test_one_collator_trains_on_one_split_and_prompts_with_another(smollm):
    texts = map_with_processor(Dataset.from_dict({"text": cases.TEXTS, "weight": [1.0] * 3}), smollm, labels="all")
    splits = DatasetDict(train=texts, plain=texts.remove_columns("labels"), test=questions(smollm))
    for model in (None, tiny.model("LlamaForCausalLM", smollm)):
        collator = Collator(splits, smollm, model=model)
        train, plain, test = (collator(list(rows)) for rows in splits.values())
        assert train["attention_mask"][:, 0].all() and "weight" in train
        assert plain["attention_mask"][:, 0].all() == (model is None)
        assert test["attention_mask"][:, -1].all() and set(test) == {"input_ids", "attention_mask"}


@pytest.mark.newest
@pytest.mark.parametrize("name", ["Llava", "Qwen2VL", "Mllama"])
def test_prompts_with_images(name, assert_same):
    case = cases.CASES[name]
    processor = case.processor()
    model = case.model(processor)
    data = case.data(processor, case.padding).remove_columns("labels").add_column("row", range(3))
    plain = case.data(processor, {}).remove_columns("labels")
    alone = torch.cat([generated(model, **Collator(plain, processor)([row])) for row in plain])
    assert_same(generated(model, **Collator(data, processor, model=model)(list(data))), alone)


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize("packed", [False, True])
def test_labels_that_are_made_follow_the_loss_mask(gpt2, mask, packed):
    data = Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9, 10]], mask: [[0, 0, 1], [1, 1, 0]]})
    data = pack(data, 6) if packed else data
    collator = Collator(data, gpt2, padding_free=True)
    assert collator(list(data))["labels"].tolist() == [[-100, -100, 7, -100, 9, -100]]
    with pytest.raises(ProcFeaturesError, match=f"{mask}.*remove_unused_columns=False"):
        collator(list(data.remove_columns(mask)))


@pytest.mark.newest
@torch.no_grad()
def test_preference_rows_with_shared_images():
    case = cases.CASES["Qwen2VL"]
    processor = case.processor()
    model, rows = case.model(processor), case.data(processor, {})
    own = ["input_ids", "attention_mask", "mm_token_type_ids", "labels"]
    data = rows.map(lambda row: {f"rejected_{name}": row[name][:-1] for name in own})
    data = data.rename_columns({name: f"chosen_{name}" for name in own})
    for given in (None, model):
        batch = Collator(data, processor, model=given)(list(data))
        chosen = {name.removeprefix("chosen_"): value for name, value in batch.items() if "rejected" not in name}
        judges.next_tokens(model, chosen, list(rows))
        assert batch["rejected_labels"].shape[1] == batch["chosen_labels"].shape[1] - 1
        assert check(data, processor, given).problems == []


@pytest.mark.parametrize(
    "name", ["DetrImageProcessor", pytest.param("Qwen2VLImageProcessor", marks=pytest.mark.newest)]
)
def test_prefixed_images_are_batched_like_any_others(name, image_dataset, assert_same):
    processor = getattr(tf, name)(**({"do_resize": False} if "Detr" in name else {}))
    source = image_dataset([(56, 84), (112, 56)]).remove_columns("label")
    plain, prefixed = (map_with_processor(source, processor, **options) for options in ({}, {"prefix": "query_"}))
    expected = {f"query_{name}": value for name, value in Collator(plain, processor)(list(plain)).items()}
    assert_same(Collator(prefixed, processor)(list(prefixed)), expected)
    assert check(prefixed, processor).problems == []


def test_prefixed_audio(wav2vec2, speech_dataset, assert_same):
    source = speech_dataset([0.2, 0.3]).remove_columns("sentence")
    plain, prefixed = (map_with_processor(source, wav2vec2, **options) for options in ({}, {"prefix": "a_"}))
    expected = Collator(plain, wav2vec2)(list(plain))["input_values"]
    assert_same(Collator(prefixed, wav2vec2)(list(prefixed)), {"a_input_values": expected})


def test_what_was_learnt_from_a_model_serves_a_new_collator_in_many_threads(bert, text_dataset, assert_same):
    bert.padding_side = "left"
    model, data = tiny.model("BertForSequenceClassification", bert), map_with_processor(text_dataset(4), bert)
    pickled = pickle.dumps(ModelProfile.of(model, bert))
    assert len(pickled) < 10_000
    collator = Collator(data.select_columns("input_ids"), bert, model=pickle.loads(pickled))
    expected = Collator(data, bert, model=model)(list(data))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(collator, [list(data)] * 16)), [expected] * 16)
    assert expected["attention_mask"][:, 0].all()
