"""`pack(share_prefixes=True)`, and batches of such packs."""

import pickle

import numpy as np
import pytest
import torch
import transformers as tf
from conformance import packs as conformance
from conformance import tiny
from conformance.packs import SMALL, rows_with_prefixes
from datasets import Dataset, concatenate_datasets, load_from_disk
from hypothesis import given
from hypothesis import strategies as st

from procfeatures import Collator, ProcFeaturesError, check, map_with_processor, pack, show, with_format
from procfeatures.columns.packs import rows_in
from procfeatures.compat import hf_model

pytestmark = pytest.mark.slow

TOKENS = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([0, 0, 0, 1]), st.sampled_from([1, 1, 1, 2])), max_size=9
)


def as_lists(rows):
    return sorted(
        (row["input_ids"].tolist(), row["labels"][1:].tolist(), row["weights"].tolist())
        for row in rows
        if len(row["labels"])
    )


@given(st.lists(TOKENS, min_size=1, max_size=25).filter(any), st.integers(9, 30), st.booleans(), st.booleans())
def test_every_row_can_be_rebuilt_with_its_labels(tokens, length, is_stream, is_packed):
    columns = {
        "input_ids": [[id for id, _, _ in row] for row in tokens],
        "labels": [[id if has_loss else -100 for id, has_loss, _ in row] for row in tokens],
        "weights": [[weight for _, _, weight in row] for row in tokens],
    }
    rows = with_format(Dataset.from_dict(columns))
    source = pack(rows, 12) if is_packed else rows
    packs = list(pack(source.to_iterable_dataset() if is_stream else source, max(length, 12), share_prefixes=True))
    assert as_lists(row for each in packs for row in rows_in(each)) == as_lists(rows)
    assert all(len(each["input_ids"]) <= max(length, 12) and each["input_ids"][0] < 0 for each in packs)


@pytest.mark.parametrize(("system", "turns", "least_saving"), [(1500, 4, 3), (600, 1, 2.5), (0, 4, 1.2), (0, 1, 1)])
def test_packs_are_full_and_smaller(system, turns, least_saving):
    random, ids, labels = np.random.default_rng(0), [], []

    def text(median):
        return random.integers(0, 50_000, int(min(random.lognormal(np.log(median), 0.6), 250)) + 1).tolist()

    prompts = [random.integers(0, 50_000, system).tolist() for _ in range(3)]
    for number in range(300):
        history = list(prompts[number % 3])
        for _ in range(turns):
            history += text(40)
            reasoning, answer = text(60), text(50)
            ids.append(history + reasoning + answer)
            labels.append([-100] * len(history) + reasoning + answer)
            history += answer
    packs = pack(Dataset.from_dict({"input_ids": ids, "labels": labels}), 4096, share_prefixes=True)
    stored = sum(map(len, packs["input_ids"]))
    assert stored > 0.9 * 4096 * len(packs)
    assert sum(map(len, ids)) >= least_saving * stored


@pytest.mark.newest
@pytest.mark.parametrize("family", ["Llama", "Gemma3", "Mistral", "Mixtral"])
def test_the_loss_and_gradients_are_those_of_the_rows_alone(family):
    assert conformance.check(f"{family} packs") == {}


@pytest.mark.newest
def test_chunked_attention():
    layers = {"attention_chunk_size": 5, "layer_types": ["chunked_attention", "full_attention"]}
    model = tiny.language_model("Llama4", **SMALL, **layers, intermediate_size_mlp=32, num_local_experts=2)
    rows = rows_with_prefixes()
    packs = pack(rows, 48, share_prefixes=True)
    alone = conformance.loss_and_gradients(model, ({name: row[name][None] for name in row} for row in rows))
    conformance.assert_trains_alike(model, [Collator(packs, None, model=model)(list(packs))], alone)


@pytest.mark.newest
@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_flex_attention_gets_a_block_mask_for_each_kind_of_layer():
    packs = pack(rows_with_prefixes(), 48, share_prefixes=True)
    dense, flex = (
        tiny.language_model("Gemma3", **SMALL, attn_implementation=way) for way in ("sdpa", "flex_attention")
    )
    batch = pickle.loads(pickle.dumps(Collator(packs, None, model=flex)(list(packs))))
    masks = batch["attention_mask"].values()
    assert [isinstance(mask, torch.nn.attention.flex_attention.BlockMask) for mask in masks] == [True, True]
    assert all(mask.to("cpu", non_blocking=True) is mask for mask in masks)
    torch.testing.assert_close(flex(**batch).loss, dense(**Collator(packs, None, model=dense)(list(packs))).loss)


@pytest.mark.newest
@pytest.mark.parametrize("how", ["stored", "saved", "stream"])
def test_trainer_takes_the_same_step_as_on_the_rows(how, tmp_path):
    rows = rows_with_prefixes()
    packs = pack(rows.to_iterable_dataset() if how == "stream" else rows, 48, share_prefixes=True)
    if how == "saved":
        packs.save_to_disk(tmp_path / "saved")
        packs = load_from_disk(tmp_path / "saved").shuffle(seed=0)
    weights = []
    for data, options in ((rows, {"padding_free": True}), (packs, {})):
        model = tiny.language_model("Gemma3", **SMALL)
        settings = {"optim": "sgd", "learning_rate": 0.1, "gradient_checkpointing": True, "save_strategy": "no"}
        arguments = tf.TrainingArguments(
            tmp_path, max_steps=1, per_device_train_batch_size=16, use_cpu=True, **settings
        )
        tf.Trainer(model, arguments, Collator(data, None, model=model, **options), data).train()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.newest
def test_nothing_else_can_train_on_them(tmp_path):
    rows, model = rows_with_prefixes(), tiny.language_model("Llama", **SMALL)
    packs, plain = pack(rows, 48, share_prefixes=True), pack(rows, 48)
    for collator in (
        Collator(packs, None),
        Collator(plain, None, model=model),
        Collator(rows, None, padding_free=True),
    ):
        with pytest.raises(ProcFeaturesError, match=r"share prefixes.*model="):
            collator(list(packs))
    with pytest.raises(ProcFeaturesError, match="lack the column 'position_ids'"):
        Collator(packs, None, model=model)(list(packs.remove_columns("position_ids")))
    for shares in (False, True):
        with pytest.raises(ProcFeaturesError, match="cannot be packed again"):
            pack(packs, 96, share_prefixes=shares)
    with pytest.raises(IndexError):
        model(packs[0]["input_ids"][None])


@pytest.mark.newest
def test_beside_ordinary_packs():
    rows, model = rows_with_prefixes(), tiny.language_model("Llama", **SMALL)
    both = with_format(concatenate_datasets([pack(rows, 48), pack(rows, 48, share_prefixes=True)]))
    alone = conformance.loss_and_gradients(model, [{name: row[name][None] for name in row} for row in rows] * 2)
    collator = Collator(both, None, model=model)
    conformance.assert_trains_alike(model, [collator([both[0]]), collator(list(both)[1:])], alone)


def assert_packs_give_the_loss_of(rows, model, packs, collator):
    alone = ({name: row[name][None] for name in ("input_ids", "labels")} for row in rows)
    conformance.assert_trains_alike(
        model, [collator([each]) for each in packs], conformance.loss_and_gradients(model, alone)
    )


@pytest.mark.newest
@pytest.mark.parametrize("shares", [False, True])
def test_a_pack_may_end_in_the_pad_token(shares):
    tokenizer = tiny.smollm()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.pad_token = "<|im_end|>"
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )
    chats = [[{"role": "user", "content": "Count."}, {"role": "assistant", "content": str(n)}] for n in range(5)]
    rows = map_with_processor(Dataset.from_dict({"messages": chats}), tokenizer, labels="assistant")
    packs, model = pack(rows, 32, share_prefixes=shares), tiny.language_model("Llama", tokenizer)
    for joins in (False, True):
        assert_packs_give_the_loss_of(rows, model, packs, Collator(packs, tokenizer, model=model, padding_free=joins))
    assert check(packs, tokenizer, model).problems == []


@pytest.mark.newest
def test_the_mask_follows_a_later_change_of_attention():
    rows, model = rows_with_prefixes(), tiny.language_model("Llama", **SMALL, attn_implementation="sdpa")
    packs = pack(rows, 48, share_prefixes=True)
    collator = Collator(packs, None, model=model)
    model.set_attn_implementation("eager")
    assert_packs_give_the_loss_of(rows, model, packs, collator)
    hf_model.set_attention(model.config, "flash_attention_2")
    with pytest.raises(ProcFeaturesError, match="flash attention"):
        collator([packs[0]])


@pytest.mark.newest
def test_a_window_that_the_model_never_reads():
    rows, model = rows_with_prefixes(), tiny.language_model("Llama", **SMALL, sliding_window=4)
    packs = pack(rows, 48, share_prefixes=True)
    assert_packs_give_the_loss_of(rows, model, packs, Collator(packs, None, model=model))


@pytest.mark.newest
def test_a_few_among_many_ordinary_packs():
    rows, model = rows_with_prefixes(), tiny.language_model("Llama", **SMALL)
    packs = pack(rows, 48, share_prefixes=True)
    many = pack(concatenate_datasets([rows] * 500), 48)
    joined = concatenate_datasets([many.skip(77), packs, many])
    assert_packs_give_the_loss_of(rows, model, packs, Collator(joined, None, model=model))


@pytest.mark.parametrize("shares", [False, True])
def test_packing_packs_again_keeps_each_row_whole_and_apart(shares):
    rows = rows_with_prefixes().map(lambda row: {"weights": [1] * len(row["labels"])})
    shorter = pack(pack(rows, 48), 32, share_prefixes=shares)
    assert as_lists(row for each in shorter for row in rows_in(each)) == as_lists(rows)
    with pytest.raises(ProcFeaturesError, match="packs already"):
        pack(shorter.remove_columns("position_ids"), 96)


def test_check_promises_no_saving_where_weights_differ():
    rows = rows_with_prefixes()
    assert "would save" in str(check(rows, None))
    weighted = rows.map(lambda row, at: {"weights": [at] * len(row["labels"])}, with_indices=True)
    assert "would save" not in str(check(weighted, None))


@pytest.mark.newest
def test_check_reports_rows_on_both_sides_of_longropes_switch():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 21}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    lengths = {"original_max_position_embeddings": 21, "max_position_embeddings": 84}
    rows, model = rows_with_prefixes(), tiny.language_model("Phi3", **SMALL, **lengths, rope_parameters=rope)
    for data in (pack(rows, 400), pack(rows, 48, share_prefixes=True)):
        (problem,) = check(data, None, model).problems
        assert "over 21 tokens, which makes LongRoPE" in problem
    assert check(pack(rows.filter(lambda row: len(row["labels"]) <= 21), 48), None, model).problems == []


def with_flash():
    model = tiny.language_model("Llama", **SMALL)
    hf_model.set_attention(model.config, "flash_attention_2")
    return model


@pytest.mark.newest
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_flash, 'flash attention.*"sdpa"'),
        (lambda: tiny.language_model("Lfm2", **SMALL), "layers of the kind 'conv'"),
        (lambda: tiny.language_model("RecurrentGemma", **SMALL), "no mask can steer"),
        (lambda: tiny.language_model("Mpt", **SMALL).bfloat16(), "such a pack"),
        (lambda: tiny.model("GPTNeoForCausalLM", **SMALL, attention_types=[[["local"], 2]]), "such a pack"),
        (lambda: tiny.language_model("Mixtral", **SMALL, output_router_logits=True), "output_router_logits"),
        (lambda: tiny.adapted(tiny.language_model("Llama", **SMALL), "PrefixTuning"), "virtual tokens"),
        (lambda: conformance.rows_with_media("Qwen2Audio")[1], "fails on such a pack"),
    ],
)
def test_models_that_cannot_share_prefixes(make, message):
    with pytest.raises(ProcFeaturesError, match=f"(?s){message}.*without share_prefixes"):
        Collator(pack(rows_with_prefixes(), 48, share_prefixes=True), None, model=make())


def test_rows_that_cannot_share_prefixes():
    with pytest.raises(ProcFeaturesError, match="no column 'labels'"):
        pack(rows_with_prefixes().remove_columns("labels"), 48, share_prefixes=True)
    with pytest.raises(ProcFeaturesError, match="'pixel_values'"):
        pack(rows_with_prefixes().add_column("pixel_values", [[0.5]] * 10), 48, share_prefixes=True)


@pytest.mark.newest
def test_check_and_show(smollm, texts):
    def chats(system):
        turns = [[("system", system), ("user", text), ("assistant", text)] for text in texts(6)]
        messages = [[{"role": role, "content": content} for role, content in row] for row in turns]
        return map_with_processor(Dataset.from_dict({"messages": messages}), smollm, labels="assistant")

    rows, model = chats("Be brief. " * 60), tiny.language_model("Llama", smollm)
    packs = pack(rows, 4096, share_prefixes=True)
    saving = f"about {1 - len(packs[0]['input_ids']) / sum(map(len, rows['input_ids'])):.0%} of the tokens"
    for data in (rows, pack(rows, 600), rows.to_iterable_dataset()):
        assert f"share_prefixes=True) would save {saving}" in str(check(data, smollm))
    assert "share_prefixes" not in str(check(chats("Hi"), smollm))
    for given_model in (None, model, tiny.adapted(tiny.language_model("Llama", smollm).bfloat16(), "Lora")):
        report = check(packs, smollm, given_model)
        assert report.problems == []
        assert f"shared prefixes save {saving}" in str(report)
    page = str(show(packs, smollm))
    assert "document 5, after" in page
    assert page.count("<|im_start|>system") == 1
