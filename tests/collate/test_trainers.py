"""Under TRL's trainers, and under `Trainer` in two processes."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers as tf
from conformance import cases, templates, tiny
from datasets import Dataset, interleave_datasets
from datasets.distributed import split_dataset_by_node

from procfeatures import Collator, ProcFeaturesError, map_with_processor, pack

pytestmark = [pytest.mark.newest, pytest.mark.slow]

STEPS = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "bf16": False}


@pytest.fixture
def chats(texts):
    def chats(count):
        pairs = zip(texts(count, longest=6), texts(count, 1, longest=12), strict=True)
        return Dataset.from_dict(
            {"messages": [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] * 2 for a, b in pairs]}
        )

    return chats


def sft(folder, model, data, processor, collator=None, **options):
    import trl

    config = trl.SFTConfig(str(folder), **STEPS, per_device_eval_batch_size=64, gradient_checkpointing=False, **options)
    return trl.SFTTrainer(model, config, collator, data, data, processor)


def test_the_loss_is_sft_trainers_own(smollm, tmp_path, chats):
    model = tf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    data = map_with_processor(chats(3), smollm, labels="assistant")
    theirs = sft(tmp_path, model, chats(3), smollm, assistant_only_loss=True)
    # TRL's template also has loss on the line break after each end token, which no model has to generate.
    for row, their_row in zip(data, theirs.eval_dataset, strict=True):
        assert row["input_ids"].tolist() == their_row["input_ids"]
        differing = row["input_ids"][row["labels"] != torch.tensor(their_row["labels"])]
        assert not smollm.decode(differing).strip()
    with torch.no_grad():
        ours = model.eval()(**Collator(data, smollm)(list(data))).loss.item()
    for rows in (data, pack(data, 512)):
        assert sft(tmp_path, model, rows, smollm, max_length=None).evaluate()["eval_loss"] == pytest.approx(
            ours, rel=1e-4
        )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("prepared", [False, True])
def test_sft_trainer_with_our_collator(smollm, tmp_path, packed, prepared, chats):
    model, data = tiny.model("LlamaForCausalLM", smollm), map_with_processor(chats(6), smollm, labels="assistant")
    with torch.no_grad():
        expected = model(**Collator(data, smollm)(list(data))).loss.item()
    data = pack(data, 512) if packed else data
    options = {"dataset_kwargs": {"skip_prepare_dataset": not prepared}}
    trainer = sft(tmp_path, model, data, smollm, Collator(data, smollm, model=model), **options)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer.train().training_loss > 0


def test_sft_trainer_never_drops_the_images_in_silence(tmp_path):
    case = cases.CASES["Llava"]
    processor = case.processor()
    processor.chat_template = (templates.FOLDER / "llava_next.jinja").read_text()
    model, data = case.model(processor), case.data(processor, {})
    collator = Collator(data, processor, model=model)
    with torch.no_grad():
        expected = model(**collator(list(data))).loss.item()
    for given in (collator, None):
        with pytest.raises(ProcFeaturesError, match=r"'pixel_values'.*remove_unused_columns=False"):
            sft(tmp_path, model, data, processor, given).evaluate()
    with pytest.warns(UserWarning, match="'pixel_values' was removed"), pytest.raises(ProcFeaturesError, match="lack"):
        sft(tmp_path, model, data, processor, collator, max_length=None).evaluate()
    options = {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    trainer = sft(tmp_path, model, data, processor, collator, **options)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ProcFeaturesError, match="DataCollatorForLanguageModeling would drop column 'pixel_values'"):
        sft(tmp_path, model, data, processor.tokenizer, **options).evaluate()
    for rows in (data, data.to_iterable_dataset()):
        with pytest.raises(ProcFeaturesError, match="DataCollatorWithFlattening would drop column 'pixel_values'"):
            next(iter(torch.utils.data.DataLoader(rows, 2, collate_fn=tf.DataCollatorWithFlattening())))


def test_dpo_trainer_gets_lists(smollm, tmp_path):
    import trl

    source = Dataset.from_dict(
        {"prompt": ["Say", "Go"], "chosen": [" yes", " on and on"], "rejected": [" no way", " off"]}
    )
    processed = map_with_processor(source, smollm, inputs="prompt", prefix="own_", remove_columns=[])
    config = trl.DPOConfig(str(tmp_path), **STEPS, gradient_checkpointing=False)
    batches = []
    for data in (source, processed):
        models = [tiny.model("LlamaForCausalLM", smollm) for _ in range(2)]
        trainer = trl.DPOTrainer(*models, config, train_dataset=data, eval_dataset=data, processing_class=smollm)
        batches.append(next(iter(trainer.get_eval_dataloader()))["input_ids"])
    assert torch.equal(*batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["Qwen2VL", "DetrForObjectDetection", "LlamaForCausalLM on documents"])
def test_a_stream_in_one_process_reaches_the_model_whole(name, workers, tmp_path, assert_same):
    case = cases.CASES[name]
    processor = case.processor()
    data = case.data(processor, {})
    stream = data.to_iterable_dataset()
    collator = Collator(stream, processor)
    arguments = tf.TrainingArguments(tmp_path, **STEPS, dataloader_num_workers=workers)
    (batch,) = tf.Trainer(case.model(processor), arguments, collator, stream).get_train_dataloader()
    assert_same(batch, collator(list(data)))


def two_packs():
    return pack(Dataset.from_dict({name: [[5, 6], [7, 8]] * 2 for name in ("input_ids", "labels")}), 4).shuffle(seed=0)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("way", ["stored", "streamed", "split by node", "in a worker"])
def test_packs_without_our_collator_are_an_error(smollm, tmp_path, size, way):
    packs = two_packs() if way == "stored" else two_packs().to_iterable_dataset()
    collator = Collator(packs, smollm)
    packs = split_dataset_by_node(packs, 0, 1) if way == "split by node" else packs
    workers = int(way == "in a worker")
    arguments = tf.TrainingArguments(
        tmp_path, **STEPS, per_device_train_batch_size=size, dataloader_num_workers=workers
    )
    model = tiny.model("LlamaForCausalLM", smollm)
    for stock in (None, tf.DataCollatorWithPadding(smollm), tf.DataCollatorWithFlattening()):
        with pytest.raises(ProcFeaturesError, match="would let their documents attend to each other"):
            tf.Trainer(model, arguments, stock, packs).train()
    with pytest.raises(ProcFeaturesError, match="collate_fn"):
        next(iter(torch.utils.data.DataLoader(packs, size)))
    assert tf.Trainer(model, arguments, collator, packs).train().training_loss > 0


def test_packs_that_are_combined_and_collators_that_are_wrapped(smollm):
    class Flattening(tf.DataCollatorWithFlattening):
        pass

    packs, stream = two_packs(), two_packs().to_iterable_dataset()
    combined = [
        torch.utils.data.ConcatDataset([packs, packs]),
        torch.utils.data.Subset(packs, [0, 1]),
        torch.utils.data.ChainDataset([stream, stream]),
        interleave_datasets([stream, stream]),
    ]
    for rows in combined:
        for stock in (None, Flattening(), partial(tf.default_data_collator)):
            with pytest.raises(ProcFeaturesError, match="would let their documents attend to each other"):
                next(iter(torch.utils.data.DataLoader(rows, 2, collate_fn=stock)))
        batch = next(iter(torch.utils.data.DataLoader(rows, 2, collate_fn=Collator(packs, smollm))))
        assert batch["position_ids"].flatten().tolist() == [0, 1] * 4


def test_packs_for_a_collator_of_the_users_own(smollm):
    def first_batch(packs, **options):
        return next(iter(torch.utils.data.DataLoader(packs, **options)))

    with pytest.raises(ValueError, match=r"packs need procfeatures\.Collator"):
        first_batch(two_packs(), collate_fn=lambda rows: smollm.pad(rows, return_tensors="pt"))
    stream = two_packs().to_iterable_dataset()
    assert first_batch(stream, batch_size=None)["seq_lengths"].tolist() == [2, 2]
    with_own_mask = stream.map(lambda row: {"same_document": (row["position_ids"] == 0).cumsum(0)})
    assert first_batch(with_own_mask)["same_document"].tolist() == [[1, 1, 2, 2]]


JOB = """
    import json, pytest, torch, transformers as tf
    from conformance import cases, tiny
    from datasets import load_from_disk
    from procfeatures import Collator, ProcFeaturesError, map_with_processor, pack

    tokenizer, found = tiny.smollm(), {}
    stream = map_with_processor(load_from_disk("chats").to_iterable_dataset(), tokenizer, labels="assistant")
    for name, data, side, options, workers in [
        ("padded", stream, "right", {}, 0),
        ("left", stream, "left", {}, 1),
        ("packed", pack(stream, 400), "right", {}, 0),
        ("flat", stream, "right", {"padding_free": True}, 0),
    ]:
        for dispatches in (None, False):
            tokenizer.padding_side, model = side, tiny.model("LlamaForCausalLM", tokenizer)
            arguments = tf.TrainingArguments(
                "out", max_steps=2, per_device_train_batch_size=2, logging_steps=1, save_strategy="no", use_cpu=True,
                ddp_backend="gloo", dataloader_num_workers=workers, accelerator_config={"dispatch_batches": dispatches},
            )
            trainer = tf.Trainer(model, arguments, Collator(data, tokenizer, **options), data)
            trainer.train()
            found.setdefault(name, []).append([entry["loss"] for entry in trainer.state.log_history[:2]])
    assert arguments.world_size == 2

    # Fifteen rows do not fill the last batch of either process, and it has another width than the first.
    tokenizer.padding_side = "right"
    odd = stream.take(15)
    collator = Collator(odd, tokenizer)
    for size, options in [(2, {}), (4, {}), (4, {"split_batches": True}), (2, {"dispatch_batches": False})]:
        arguments = tf.TrainingArguments(
            "out", max_steps=5, per_device_train_batch_size=size, per_device_eval_batch_size=size, save_strategy="no",
            use_cpu=True, ddp_backend="gloo", accelerator_config=options,
        )
        trainer = tf.Trainer(tiny.model("LlamaForCausalLM", tokenizer), arguments, collator, odd)
        trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
        trainer.train()
        predicted = [row[row != -100].tolist() for row in trainer.predict(odd).label_ids]
        predicted = predicted[:15] if "dispatch_batches" in options else predicted  # accelerate then repeats rows.
        assert predicted == [row["labels"][row["labels"] != -100].tolist() for row in odd], (size, options)

    case = cases.CASES["Qwen2VL"]
    processor = case.processor()
    images = case.data(processor, {}).to_iterable_dataset()
    arguments = tf.TrainingArguments("out", max_steps=1, use_cpu=True, ddp_backend="gloo")
    batches = tf.Trainer(case.model(processor), arguments, Collator(images, processor), images).get_train_dataloader()
    if arguments.process_index == 0:  # Only this process collates, and it raises before it sends anything.
        with pytest.raises(ProcFeaturesError, match="'pixel_values'.*dispatch_batches"):
            next(iter(batches))
    if arguments.process_index == 0:
        open("found.json", "w").write(json.dumps(found))
"""


def test_streams_in_two_processes(tmp_path, environment, script, chats):
    chats(40).save_to_disk(tmp_path / "chats")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--rdzv-conf=is_host=1",
        str(script(tmp_path, JOB)),
    ]
    done = subprocess.run(
        launch, cwd=tmp_path, env=environment(GLOO_SOCKET_IFNAME="lo"), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads((tmp_path / "found.json").read_text())
    assert len(found) == 4
    for dispatched, each_its_own in found.values():
        assert dispatched == pytest.approx(each_its_own, rel=1e-4)
