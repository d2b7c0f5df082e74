"""Trials of models as people load them: in bfloat16, under PEFT, offloaded, sharded, or not yet on their device."""

import copy
import pickle

import pytest
import torch
import transformers as tf
from conformance import judges, tiny
from datasets import Dataset

from procfeatures import Collator, ProcFeaturesError, check, pack
from procfeatures.collate.model_info import UNSHIFTED
from procfeatures.collate.model_profile import ModelProfile
from procfeatures.compat import hf_model

pytestmark = [pytest.mark.newest, pytest.mark.slow]

SMALL = {"vocab_size": 200, "pad_token_id": 0}


@pytest.fixture
def packs():
    ids = [list(range(start, start + length)) for start, length in ((10, 5), (30, 4), (50, 6), (70, 2))]
    return pack(Dataset.from_dict({"input_ids": ids, "labels": ids}), 9)


def llama(**settings):
    return tiny.model("LlamaForCausalLM", **SMALL, **settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", tiny.MIXING)
def test_a_model_that_mixes_documents_is_refused_however_little_it_does(name, dtype, packs):
    model = tiny.language_model(name, **SMALL, initializer_range=0.02).to(dtype)
    with pytest.raises(ProcFeaturesError, match="does not keep them apart"):
        Collator(packs, None, model=model)


@pytest.mark.parametrize("name", ["Llama", "Mixtral", "Qwen3Moe", "Gemma3"])
def test_a_sound_model_is_accepted_in_bfloat16(name, packs):
    assert check(packs, None, tiny.language_model(name, **SMALL).bfloat16()).problems == []


def on_meta(model):
    return model.to("meta")


def partitioned(model):
    """As ZeRO-3 leaves the weights until its engine starts."""
    for weight in model.parameters():
        weight.data = torch.empty(0)
    return model


def offloaded(model):
    import accelerate

    return accelerate.cpu_offload(model, torch.device("cpu"))


def with_flash(model):
    hf_model.set_attention(model.config, "flash_attention_2")
    return model


@pytest.mark.parametrize("state", [on_meta, partitioned, offloaded, with_flash])
def test_a_model_that_cannot_run_as_it_is_still_gets_a_verdict(state, packs, caplog):
    model = state(llama(num_attention_heads=4, head_dim=8))
    Collator(packs, None, model=model)
    report = check(packs, None, model)
    assert report.problems == []
    assert ("could not be tried" in caplog.text) == ("tiny copy" in str(report)) == (state is not offloaded)
    with pytest.raises(ProcFeaturesError, match="does not keep them apart"):
        Collator(packs, None, model=state(tiny.language_model("Lfm2", **SMALL)))


def test_a_model_of_full_size_on_the_meta_device(packs):
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=4))
    assert check(packs, None, model).problems == []


def test_a_trial_that_cannot_run_is_no_pass(packs):
    class Broken(tf.LlamaForCausalLM):
        def forward(self, input_ids, **kwargs):
            raise RuntimeError("no kernel")

    with pytest.raises(ProcFeaturesError, match=r"could not be tried.*no kernel"):
        Collator(packs, None, model=Broken(llama().config))


@pytest.mark.parametrize("state", [copy.copy, on_meta])
@pytest.mark.parametrize("method", tiny.ADAPTERS)
def test_peft(method, state, packs):
    model = state(tiny.adapted(llama(), method))
    if method == "Lora":
        assert check(packs, None, model).problems == []
    else:
        with pytest.raises(ProcFeaturesError, match="virtual tokens"):
            Collator(packs, None, model=model)


def test_a_wrapper_that_adds_a_mask_is_tried_too(packs):
    class Masking(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, input_ids, **kwargs):
            return self.inner(input_ids, torch.ones_like(input_ids), **kwargs)

    with pytest.raises(ProcFeaturesError, match="does not keep them apart"):
        Collator(packs, None, model=torch.compile(Masking()))


@torch.no_grad()
def test_a_model_that_takes_one_pack_at_a_time(packs):
    class OneRow(tf.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, labels=None, **kwargs):
            assert len(input_ids) == 1
            return super().forward(input_ids, position_ids=position_ids, labels=labels, **kwargs)

    model = OneRow(llama().config)
    with pytest.raises(ProcFeaturesError, match=r"only one such row at a time.*padding_free=True"):
        Collator(packs, None, model=model)
    assert model(**Collator(packs, None, model=model, padding_free=True)(list(packs))).loss.isfinite()


@torch.no_grad()
def test_convolutions_that_start_again_at_each_document(packs, monkeypatch):
    """As the GPU's kernel does when it is given `seq_idx`."""
    module = tf.models.lfm2.modeling_lfm2
    plain = module.causal_conv1d_fn

    def kernel(states, *args, seq_idx=None, **kwargs):
        if seq_idx is None:
            return plain(states, *args, **kwargs)
        out = torch.empty_like(states)
        for row, index in enumerate(seq_idx):
            parts = states[row : row + 1].split(index.bincount().tolist(), -1)
            out[row] = torch.cat([plain(part, *args, **kwargs) for part in parts], -1)[0]
        return out

    monkeypatch.setattr(module, "causal_conv1d_fn", kernel)
    model = tiny.language_model("Lfm2", **SMALL)
    judges.documents(model, Collator(packs, None, model=model)(list(packs)), list(packs))


@torch.no_grad()
def test_padding_stays_out_of_the_loss_that_balances_experts(packs):
    model = tiny.language_model("Mixtral", **SMALL, output_router_logits=True)
    ids = [part for row in packs for part in row["input_ids"].split(row["seq_lengths"].tolist())]
    padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    expected = model(padded, padded != 0).aux_loss
    torch.testing.assert_close(model(**Collator(packs, None, model=model)(list(packs))).aux_loss, expected)
    with pytest.raises(ProcFeaturesError, match="Remove pad_to_multiple_of"):
        Collator(packs, None, model=model, pad_to_multiple_of=8)


def test_a_sharded_model_trains_after_its_trial(packs, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, mesh = llama(), init_device_mesh("cpu", (1,))
        expected = model(**Collator(packs, None)(list(packs))).loss
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        collator = pickle.loads(pickle.dumps(Collator(packs, None, model=model)))
        assert check(packs, None, model).problems == []
        loss = model(**collator(list(packs))).loss
        loss.backward()
        torch.testing.assert_close(loss, expected)
        assert all(weight.grad is not None for weight in model.parameters())
    finally:
        torch.distributed.destroy_process_group()


def test_data_parallel_would_cut_the_bounds_of_flash_attention(packs, tmp_path, monkeypatch):
    flash, plain = with_flash(llama()), llama()
    with pytest.raises(ProcFeaturesError, match=r"DataParallel.*torchrun"):
        Collator(packs, None, model=torch.nn.DataParallel(flash))(list(packs))
    assert "cu_seq_lens_q" in Collator(packs, None, model=torch.nn.DataParallel(plain))(list(packs))

    arguments = tf.TrainingArguments(tmp_path, use_cpu=True)
    batches = tf.Trainer(plain, arguments, Collator(packs, None, model=flash), packs).get_train_dataloader()
    assert len(list(batches)) == 1
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ProcFeaturesError, match="one process sees several GPUs"):
        list(batches)
    batches.end()


@pytest.mark.parametrize("family", UNSHIFTED)
@torch.no_grad()
def test_language_models_that_do_not_shift_their_labels(family):
    names = tf.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    model = tiny.model(names[family if family in names else family.replace("_", "-")], **SMALL)
    ids = torch.arange(10, 16)[None]
    outputs = model(ids, labels=ids, use_cache=False)
    torch.testing.assert_close(outputs.loss, torch.nn.functional.cross_entropy(outputs.logits[0], ids[0]))
    with pytest.raises(ProcFeaturesError, match="does not shift its labels"):
        Collator(Dataset.from_dict({"input_ids": ids, "labels": ids}), None, model=model)
    shifted = Dataset.from_dict({"input_ids": ids, "labels": ids + 1})
    assert torch.equal(Collator(shifted, None, model=model)(list(shifted))["labels"], ids + 1)


def test_prompts_of_several_lengths_for_a_model_that_reads_padding(gpt2):
    model = tiny.model("RwkvForCausalLM", gpt2, attention_hidden_size=32)
    for block in model.rwkv.blocks:
        for weight in block.parameters():
            torch.nn.init.normal_(weight, std=0.3)
    data = Dataset.from_dict({"input_ids": [[5, 6], [7]]})
    collator = Collator(data, gpt2, model=ModelProfile.of(model, gpt2))
    assert collator([data[0]])["input_ids"].tolist() == [[5, 6]]
    with pytest.raises(ProcFeaturesError, match="one prompt at a time"):
        collator(list(data))
