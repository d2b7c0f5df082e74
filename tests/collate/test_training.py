"""Tiny real models under `Trainer`, with its default arguments."""

import math

import pytest
import torch
import transformers as tf
from datasets import Dataset

from procfeatures import Collator, map_with_processor

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SEQ2SEQ = {
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2},
}

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:'pin_memory'")]


@pytest.fixture
def losses(tmp_path):
    def train(model, config, dataset, collator=None, steps=3):
        tf.set_seed(0)
        arguments = tf.TrainingArguments(tmp_path, max_steps=steps, logging_steps=1, save_strategy="no", report_to=[])
        trainer = tf.Trainer(model(config), arguments, collator, dataset)
        trainer.train()
        found = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert len(found) == steps
        assert all(math.isfinite(loss) and loss > 0 for loss in found)
        return found

    return train


def test_bert_learns_as_through_the_stock_recipe(bert, losses, text_dataset):
    source, model = text_dataset(), (tf.BertForSequenceClassification, tf.BertConfig(**TINY))
    stock = losses(*model, source.map(lambda b: bert(b["text"]), batched=True), tf.DataCollatorWithPadding(bert))
    processed = map_with_processor(source, bert)
    assert losses(*model, processed, tf.DataCollatorWithPadding(bert)) == stock
    assert losses(*model, processed, Collator(processed, bert)) == stock


@pytest.mark.parametrize("options", [{}, {"compact": True}, {"lazy": True}])
def test_vit_learns_as_through_the_stock_recipe(vit, losses, options, image_dataset):
    source, model = image_dataset(10), (tf.ViTForImageClassification, tf.ViTConfig(**TINY, patch_size=56))
    stock = losses(*model, source.map(lambda b: vit(b["image"]), batched=True).with_format("torch"))
    assert losses(*model, map_with_processor(source, vit, **options)) == stock


def test_a_stream(bert, losses, text_dataset):
    stream = map_with_processor(text_dataset().to_iterable_dataset(), bert)
    losses(tf.BertForSequenceClassification, tf.BertConfig(**TINY), stream, Collator(stream, bert))


def test_t5(t5, losses, texts):
    processed = map_with_processor(Dataset.from_dict({"text": texts(4), "text_target": texts(4, 1)}), t5)
    config = tf.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    losses(tf.T5ForConditionalGeneration, config, processed, Collator(processed, t5), 1)


def test_whisper(whisper, losses, speech_dataset):
    processed = map_with_processor(speech_dataset([0.3, 0.5]), whisper)
    losses(tf.WhisperForConditionalGeneration, tf.WhisperConfig(**SEQ2SEQ), processed, Collator(processed, whisper), 1)


def test_wav2vec2(wav2vec2, losses, speech_dataset):
    processed = map_with_processor(speech_dataset([0.6, 0.9]), wav2vec2)
    config = tf.Wav2Vec2Config(**TINY, conv_dim=[8] * 7, num_conv_pos_embedding_groups=2)
    losses(tf.Wav2Vec2ForCTC, config, processed, Collator(processed, wav2vec2), 1)


@pytest.mark.newest
def test_detr(losses, boxes_dataset, small_detr):
    detr = small_detr()
    processed = map_with_processor(boxes_dataset(), detr)
    backbone = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    config = tf.DetrConfig(**SEQ2SEQ, backbone_config=backbone, num_queries=4)
    losses(tf.DetrForObjectDetection, config, processed, Collator(processed, detr), 1)


@pytest.mark.newest
def test_qwen2_vl(smollm, losses, image_dataset, texts):
    smollm.add_special_tokens({"extra_special_tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>"]})
    processor = tf.Qwen2VLProcessor(tf.Qwen2VLImageProcessor(), smollm, tf.Qwen2VLVideoProcessor())
    source = image_dataset([(56, 84), (112, 112)]).remove_columns("label")
    source = source.add_column("text", [f"<|vision_start|><|image_pad|>{text}" for text in texts(2)])
    processed = map_with_processor(source, processor)
    batch = Collator(processed, processor)(list(processed))
    expected = processor(images=source[:]["image"], text=source[:]["text"], padding=True, return_tensors="pt")
    assert all(torch.equal(batch[name], expected[name]) for name in {*batch, *expected})
    processed = processed.map(lambda row: {"labels": row["input_ids"]})
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10000.0}
    config = tf.Qwen2VLConfig(
        text_config={**TINY, "num_key_value_heads": 2, "vocab_size": len(smollm), "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        image_token_id=processor.image_token_id,
        vision_start_token_id=smollm.convert_tokens_to_ids("<|vision_start|>"),
    )
    losses(tf.Qwen2VLForConditionalGeneration, config, processed, Collator(processed, processor), 1)
