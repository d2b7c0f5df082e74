"""Batches with the model as the oracle."""

import gc
import pickle
import weakref

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers as tf
from conformance import cases, judges, models, tiny
from datasets import Dataset

from procfeatures import Collator, ProcFeaturesError, map_with_processor
from procfeatures.collate.model_info import BOX_REFERENCES, TEXT_FILLS

pytestmark = [pytest.mark.newest, pytest.mark.slow]

ONE_OF_EACH_KIND = list({case.kind: name for name, case in reversed(cases.CASES.items())}.values())
# These stand for an entry of a table in `collate/models.py`, or for a fault of their own.
ALSO = [*(name for name in cases.CASES if name.startswith(("Segformer", "UperNet", "SpeechT5", "Yolos"))), "Mllama"]


@pytest.mark.parametrize("name", dict.fromkeys([*ONE_OF_EACH_KIND, *ALSO]))
def test_conformance(name):
    assert models.check(name) == {}


@torch.no_grad()
def test_the_frame_of_every_detector():
    found = {}
    for model in map(cases.detector, cases.DETECTORS):
        found[model.config.model_type.replace("-", "_")] = judges.predicts_within_the_image(model)
    assert {family: "image" if within else "canvas" for family, within in found.items()} == BOX_REFERENCES


def test_the_model_decides_the_frame_over_the_processor(assert_same):
    processor = tf.DetrImageProcessor(do_resize=False)
    data = cases.CASES["DetrForObjectDetection"].data(processor, {})
    boxes = Collator(data, processor, model=cases.detector("Yolos"))(list(data))["labels"][2]["boxes"]
    assert_same(boxes, data[2]["labels"]["boxes"] / 2)


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"pad_size": {"height": 640, "width": 640}}])
def test_pretrained_detr_finds_in_a_padded_batch_the_boxes_that_its_labels_expect(options, make_image):
    processor = tf.AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", do_resize=False)
    model = tf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    ball = make_image(320, 320).point(lambda value: 200 + value // 8)
    ball.paste("darkorange", (120, 100, 260, 240), mask=_disc(140))
    alone = model(**processor(ball, return_tensors="pt"))
    query = alone.logits[0].softmax(-1)[:, :-1].amax(-1).argmax()
    x, y, width, height = (alone.pred_boxes[0, query] * 320).tolist()
    found = {"bbox": [x - width / 2, y - height / 2, width, height], "category_id": 1, "area": 1.0}
    annotations = [{"image_id": 0, "annotations": [found]}] * 2
    source = Dataset.from_dict({"image": [ball, make_image(320, 640)], "annotations": annotations})
    data = map_with_processor(source, processor, processor_kwargs=options)

    batch = Collator(data, processor)(list(data))
    outputs = model(**batch)
    best = outputs.pred_boxes[0, outputs.logits[0].softmax(-1)[:, :-1].amax(-1).argmax()]
    assert (best - batch["labels"][0]["boxes"][0]).abs().max() < 0.05


def _disc(side):
    mask = PIL.Image.new("L", (side, side))
    PIL.ImageDraw.Draw(mask).ellipse((0, 0, side, side), fill=255)
    return mask


@pytest.mark.parametrize("name", ["ParakeetForRNNT", "ParakeetForTDT"])
def test_transducers_count_only_their_rows_own_labels(name, wav2vec2):
    encoder = tiny.config("ParakeetEncoderConfig", subsampling_conv_channels=8, num_mel_bins=80)
    model = tiny.model(name, encoder_config=encoder, vocab_size=33, blank_token_id=32, pad_token_id=0)
    assert model.config.model_type in TEXT_FILLS
    labels = [[5, 6, 7], [8]]
    columns = {"input_features": torch.randn(2, 64, 80), "attention_mask": [[1] * 64] * 2, "labels": labels}
    data = Dataset.from_dict({**columns, "decoder_input_ids": [[32, *row] for row in labels]})
    model.loss_function = lambda **given: given["label_lengths"]
    assert model(**Collator(data, wav2vec2, model=model)(list(data))).loss.tolist() == [3, 1]


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "M2M100ForConditionalGeneration", "Whisper", "TrOCR"])
def test_an_encoder_decoder_trains_with_label_smoothing(name, tmp_path):
    case = cases.CASES[name]
    processor = case.processor()
    model, data = case.model(processor), case.data(processor, {})
    collator = Collator(data, processor, model=model)
    batch = collator(list(data))
    assert torch.equal(model(**batch).logits, model(**Collator(data, processor)(list(data))).logits)
    arguments = tf.TrainingArguments(
        tmp_path, max_steps=1, label_smoothing_factor=0.1, save_strategy="no", use_cpu=True
    )
    assert tf.Trainer(model, arguments, collator, data).train().training_loss > 0


def test_the_collator_neither_keeps_nor_changes_the_model(assert_same):
    tokenizer = tiny.t5()
    tokenizer.padding_side = "left"
    case = cases.CASES["T5ForConditionalGeneration"]
    model, data = case.model(tokenizer).train(), case.data(tokenizer, {})
    state, weights = torch.get_rng_state(), weakref.ref(model.shared.weight)
    collator = Collator(data, tokenizer, model=torch.nn.Sequential(model))
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    del model
    gc.collect()
    assert weights() is None
    assert_same(pickle.loads(pickle.dumps(collator))(list(data)), collator(list(data)))


@pytest.mark.parametrize("name", ["BloomForCausalLM", "MambaForCausalLM", "RobertaForMaskedLM"])
def test_a_model_that_mixes_documents_is_refused(name):
    tokenizer = tiny.roberta()
    data = cases.CASES["GPT2LMHeadModel on documents"].data(tokenizer, {})
    with pytest.raises(ProcFeaturesError, match=f"{name} was tried .* does not keep them apart"):
        Collator(data, tokenizer, model=tiny.model(name, tokenizer))


def test_prompts_stay_on_the_left_for_generation(assert_same):
    tokenizer = tiny.gpt2()
    tokenizer.padding_side = "left"
    model = tiny.model("GPT2LMHeadModel", tokenizer)
    data = map_with_processor(Dataset.from_dict({"text": cases.TEXTS}), tokenizer)
    together = model.generate(**Collator(data, tokenizer, model=model)(list(data)), max_new_tokens=3)[:, -3:]
    assert_same(together, torch.cat([model.generate(row[None], max_new_tokens=3)[:, -3:] for row in data["input_ids"]]))


@torch.no_grad()
def test_positions_for_three_axes():
    case = cases.CASES["Qwen2VL"]
    processor = case.processor()
    model, data = case.model(processor), case.data(processor, {})

    def positions(row):
        given = {name: row[name][None] for name in ("input_ids", "mm_token_type_ids")}
        return {"position_ids": model.model.get_rope_index(**given, image_grid_thw=row["image_grid_thw"])[0][:, 0]}

    placed = data.map(positions)
    batch = Collator(placed, processor)(list(placed))
    assert batch["position_ids"].shape == (3, *batch["input_ids"].shape)
    judges.next_tokens(model, batch, list(data))


def test_a_model_that_is_no_transformers_model(wav2vec2, speech_dataset):
    with pytest.raises(ProcFeaturesError, match=r"model= takes a transformers model.*found str"):
        Collator(speech_dataset([0.1]), wav2vec2, model="facebook/wav2vec2-base-960h")
