"""What the model half of the conformance suite runs: for each model, its processor and its data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import PIL.Image
import torch
import transformers as tf
from datasets import Dataset
from support.data import clip, make_image

from conformance import tiny
from procfeatures import map_with_processor

TEXTS = ["A fox.", "The quick brown fox jumps over the lazy dog.", "It rained all day, and night."]
TARGETS = ["Ein Fuchs läuft durch den Wald.", "Schnell.", "Es regnete lange."]
WORDS = [["Timbuktu"], ["Visit", "antidisestablishment", "in", "May"], ["a", "naïve", "fox"]]
TAGS = [[1], [0, 1, 2, 0], [0, 1, 2]]
SIZES = [(128, 64), (64, 128), (64, 64)]
PT = {"return_tensors": "pt"}


@dataclass(frozen=True)
class Case:
    kind: str
    processor: Callable
    model: Callable  # from the processor
    #: From the processor and its options for padding, a processed dataset.
    data: Callable
    #: What the model is held to; a function of `conformance.judges`.
    judge: str
    #: Options under which the rows are stored with padding.
    padding: dict | None = None
    #: Whether only `Collator(model=)` can know what this model needs: "left" for left padding alone, or "always".
    needs_model: str | None = None
    #: If `Collator(model=)` must refuse this data, words of its message.
    refusal: str | None = None


def _plain(columns, **fixed):
    def data(processor, options):
        source = Dataset.from_dict(columns() if callable(columns) else columns)
        return map_with_processor(source, processor, processor_kwargs={**fixed, **options})

    return data


def _by_function(columns, function):
    def data(processor, options):
        source = Dataset.from_dict(columns() if callable(columns) else columns)
        return map_with_processor(source, processor, function=partial(function, **options))

    return data


def _copied(batch, tokenizer, **options):
    encoded = tokenizer([text + (tokenizer.eos_token or "") for text in batch["text"]], **options)
    return {**encoded, "labels": encoded["input_ids"]}


def _documents(batch, tokenizer):
    rows = [tokenizer(texts).input_ids for texts in batch["texts"]]
    ids = [[id for text in row for id in text] for row in rows]
    positions = [[place for text in row for place in range(len(text))] for row in rows]
    return {"input_ids": ids, "labels": ids, "position_ids": positions}


def _choices(batch, tokenizer, **options):
    rows = [tokenizer([text] * len(TARGETS), TARGETS, **options) for text in batch["text"]]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _read(batch, processor, **options):
    return {**processor(batch["image"], **PT), "labels": processor.tokenizer(batch["text"], **options).input_ids}


def _speak(batch, processor):
    return processor(text=batch["text"], audio_target=batch["audio"], sampling_rate=16000, **PT)


def _described(token, photos):
    """Texts about a few images each, with labels that a later `map` copies from the ids."""

    def data(processor, options):
        images = [[make_image(56 + 28 * row, 56, n) for n in range(count)] for row, count in enumerate(photos)]
        texts = [token * count + text for count, text in zip(photos, TEXTS, strict=True)]
        source = Dataset.from_dict({"images": images, "text": texts})
        processed = map_with_processor(source, processor, processor_kwargs=options)
        hidden = processor.image_token_id
        return processed.map(lambda row: {"labels": row["input_ids"].masked_fill(row["input_ids"] == hidden, -100)})

    return data


def _images():
    return [make_image(*size, seed=row) for row, size in enumerate(SIZES)]


def _speech():
    audio = [{"array": clip(seconds, seed=row), "sampling_rate": 16000} for row, seconds in enumerate((0.5, 0.9, 0.7))]
    return {"audio": audio, "text": ["A FOX", "IT RAINED", "NO"]}


def _objects():
    box = {"bbox": [8.0, 16.0, 32.0, 24.0], "category_id": 1, "area": 768.0}
    annotations = [{"image_id": row, "annotations": [box] * count} for row, count in enumerate((0, 2, 1))]
    return {"image": _images(), "annotations": annotations}


def _maps(first):
    """Maps of two classes, apart from that of the tallest image, which is all `first`."""
    maps = [np.where(np.indices(size)[1] < 40, 1, 2).astype(np.uint8) for size in SIZES]
    maps[0][:] = first
    return {"image": _images(), "segmentation_maps": list(map(PIL.Image.fromarray, maps))}


def _text(kind, name, tokenizer, data, judge, needs_model=None, **settings):
    padding = None if judge == "documents" else {"padding": "max_length", "max_length": 40}
    return Case(kind, tokenizer, lambda each: tiny.model(name, each, **settings), data, judge, padding, needs_model)


def _text_cases():
    copied, packs = _by_function({"text": TEXTS}, _copied), _by_function({"texts": [TEXTS, TEXTS[:2]]}, _documents)
    causal = {"GPT2LMHeadModel": tiny.gpt2, "OPTForCausalLM": tiny.gpt2, "BloomForCausalLM": tiny.gpt2}
    causal |= dict.fromkeys(("LlamaForCausalLM", "Qwen3ForCausalLM", "GPTNeoXForCausalLM"), tiny.smollm)
    for name, tokenizer in causal.items():
        yield name, _text("causal", name, tokenizer, copied, "next_tokens")
    for name in ("GPT2LMHeadModel", "LlamaForCausalLM", "Qwen3ForCausalLM"):
        yield f"{name} on documents", _text("documents", name, causal[name], packs, "documents")
    padded = _text("causal", "LlamaForCausalLM", tiny.smollm, copied, "next_tokens")
    packed = _text("documents", "LlamaForCausalLM", tiny.smollm, packs, "documents")
    for family in tiny.MIXING:
        model = partial(tiny.language_model, family)
        if family != "Bloom":
            yield f"{family}ForCausalLM", replace(padded, kind="hybrid", model=model, needs_model="left")
        yield (
            f"{family}ForCausalLM on documents",
            replace(packed, kind="mixing", model=model, refusal="keep them apart"),
        )
    for method in tiny.ADAPTERS:
        model = partial(lambda method, tokenizer: tiny.adapted(padded.model(tokenizer), method), method)
        yield f"Llama with {method}", replace(padded, kind="PEFT", model=model, judge="losses", needs_model="left")
        on_documents = {} if method == "Lora" else {"kind": "mixing", "refusal": "keep them apart"}
        yield f"Llama with {method} on documents", replace(packed, model=model, **on_documents)
    for name, tokenizer in {"BertForMaskedLM": tiny.bert, "RobertaForMaskedLM": tiny.roberta}.items():
        yield name, _text("masked", name, tokenizer, copied, "tokens", "left")
    pairs = _plain({"text": TEXTS, "text_target": TARGETS})
    for name, tokenizer, needs in (("T5", tiny.t5, None), ("Bart", tiny.roberta, "left"), ("M2M100", tiny.t5, None)):
        name += "ForConditionalGeneration"
        yield name, _text("encoder-decoder", name, tokenizer, pairs, "texts", needs, decoder_start_token_id=0)
    words = _plain({"tokens": WORDS, "labels": TAGS}, is_split_into_words=True)
    for name in ("BertForTokenClassification", "DistilBertForTokenClassification"):
        yield name, _text("token classes", name, tiny.bert, words, "tokens", "left", num_labels=3)
    # The first row has three tokens, and three classes.
    multi = _plain({"text": ["a", *TEXTS[1:]], "labels": [[1, 0, 1], [0, 1, 0], [0, 0, 0]]})
    for name, tokenizer in (("Bert", tiny.bert), ("Roberta", tiny.roberta)):
        name += "ForSequenceClassification"
        yield name, _text("multi-label", name, tokenizer, multi, "rows", "left", num_labels=3)
    flags = _plain({"text": TEXTS, "label": [True, False, True]})
    for name in ("GPT2ForSequenceClassification", "LlamaForSequenceClassification"):
        yield name, _text("classes", name, tiny.gpt2, flags, "rows", "left")
    choices = _by_function({"text": TEXTS, "label": [0, 2, 1]}, _choices)
    for name, tokenizer in {"BertForMultipleChoice": tiny.bert, "RobertaForMultipleChoice": tiny.roberta}.items():
        yield name, _text("multiple choice", name, tokenizer, choices, "rows", "left")
    spans = _plain({"text": TEXTS, "start_positions": [1, 3, 0], "end_positions": [2, 5, 0]})
    name = "RobertaForQuestionAnswering"
    yield name, Case("spans", tiny.roberta, partial(tiny.model, name), spans, "spans", needs_model="left")


def _layout_cases():
    def columns():
        boxes = [[[10 * n, 10, 10 * n + 9, 30] for n in range(len(row))] for row in WORDS]
        return {"image": _images(), "words": WORDS, "boxes": boxes, "word_labels": TAGS}

    def model(processor):
        sizes = {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8, "patch_size": 56, "num_labels": 3}
        return tiny.model("LayoutLMv3ForTokenClassification", processor.tokenizer, **sizes)

    padding = {"padding": "max_length", "max_length": 24}
    yield "LayoutLMv3", Case("layout", tiny.layoutlmv3, model, _plain(columns), "tokens", padding, "left")


def detector(name):
    """A tiny detector. Random weights leave its boxes where they start, which is enough to see their frame."""
    settings = {"num_labels": 3, "num_queries": 6, "initializer_range": 0.02, "init_std": 0.02}
    cls = getattr(tf, f"{name}ForObjectDetection").config_class
    known = cls().to_dict()
    if name in ("Detr", "ConditionalDetr", "DabDetr", "TableTransformer"):
        settings["backbone_config"] = tiny.resnet((3,))
    elif name in ("DeformableDetr", "GroundingDino", "MMGroundingDino"):
        settings.update(backbone_config=tiny.resnet((1, 2, 3)), num_feature_levels=3)
    elif name in ("LwDetr", "RfDetr"):
        backbone = cls().backbone_config.to_dict() | {
            "hidden_size": 32,
            "num_attention_heads": 2,
            "image_size": 128,
            "patch_size": 16,
        }
        settings.update(backbone_config=backbone, d_model=64, group_detr=1)
        settings.update({"projector_scale_factors": [1.0]} if name == "LwDetr" else {})
    elif name != "Yolos":
        settings = {"num_labels": 3, "num_queries": 6, "decoder_layers": 2, "num_denoising": 0}
        return tiny.built(f"{name}ForObjectDetection", cls(**settings))
    if "text_config" in known:
        settings["text_config"] = tiny.config("BertConfig")
    return tiny.model(f"{name}ForObjectDetection", **settings)


#: For each detector, the family of its image processor.
DETECTORS = {
    **{name: name for name in ("Detr", "ConditionalDetr", "DeformableDetr", "GroundingDino", "Yolos", "RTDetr")},
    **{"DabDetr": "ConditionalDetr", "TableTransformer": "Detr", "MMGroundingDino": "GroundingDino"},
    **{"LwDetr": "DeformableDetr", "RfDetr": "RfDetr", "RTDetrV2": "RTDetr", "DFine": "RTDetr", "Deimv2": "RTDetr"},
}


def _image_processor(family, **settings):
    return getattr(tf, f"{family}ImageProcessor")(**settings)


def _image_cases():
    canvas = {"do_pad": True, "pad_size": {"height": 192, "width": 192}}
    for name, family in DETECTORS.items():
        processor = partial(_image_processor, family, do_resize=False, do_pad=True)
        model = partial(lambda name, _: detector(name), name)
        yield f"{name}ForObjectDetection", Case("detection", processor, model, _plain(_objects), "boxes", canvas)

    def semantic(name, needs_model=None, **settings):
        def model(_):
            built = tiny.built(name, getattr(tf, name).config_class(num_labels=8, **settings))
            built.decode_head.classifier.bias.data = torch.arange(8.0)  # or every class would cost the same
            return built

        processor = partial(tf.SegformerImageProcessor, do_resize=False)
        return Case("semantic", processor, model, _plain(partial(_maps, 7)), "maps", None, needs_model)

    segformer, name = {"depths": [1] * 4, "decoder_hidden_size": 8}, "SegformerForSemanticSegmentation"
    yield name, semantic(name, **segformer)
    yield f"{name} ignoring 250", semantic(name, "always", **segformer, semantic_loss_ignore_index=250)
    name, upernet = "UperNetForSemanticSegmentation", {"hidden_size": 8, "use_auxiliary_head": False}
    yield name, semantic(name, "always", backbone_config=tiny.resnet(), loss_ignore_index=-1, **upernet)

    sizes = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"), 32)
    models = {
        "Mask2Former": lambda _: tiny.model(
            "Mask2FormerForUniversalSegmentation", backbone_config=tiny.resnet(), num_labels=3, **sizes
        ),
        "MaskFormer": lambda _: tiny.model(
            "MaskFormerForInstanceSegmentation",
            backbone_config=tiny.resnet(),
            decoder_config=tiny.config("MaskFormerDetrConfig"),
            num_labels=3,
        ),
    }
    for name, model in models.items():
        processor = partial(_image_processor, name, do_resize=False, ignore_index=255)
        yield (
            name,
            Case(
                "instance",
                processor,
                model,
                _plain(partial(_maps, 255)),
                "masks",
                {"pad_size": tf.image_utils.SizeDict(height=192, width=192)},
            ),
        )


def _speech_cases():
    padding = {"padding": "max_length", "max_length": 24}
    sizes = {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "ctc_loss_reduction": "sum"}
    for name, masks in (("Wav2Vec2ForCTC", True), ("HubertForCTC", True), ("WavLMForCTC", False)):
        norm = {"feat_extract_norm": "layer", "do_stable_layer_norm": True} if masks else {}
        model = partial(_with_tokenizer, name, **sizes, **norm)
        judge = "ctc" if masks else "transcripts"
        yield name, Case("CTC", partial(tiny.wav2vec2, masks), model, _plain(_speech), judge, padding)

    def whisper(processor):
        return tiny.model("WhisperForConditionalGeneration", processor.tokenizer, decoder_start_token_id=50258)

    yield "Whisper", Case("speech to text", tiny.whisper, whisper, _plain(_speech), "texts", padding)

    def speech_to_text(processor):
        encoder = tiny.config("Wav2Vec2Config", feat_extract_norm="layer", do_stable_layer_norm=True, **sizes)
        return _joined("SpeechEncoderDecoder", encoder, processor.tokenizer)

    processor = partial(tiny.wav2vec2, True)
    yield "SpeechEncoderDecoder", Case("speech to text", processor, speech_to_text, _plain(_speech), "texts", padding)
    for step, needs in ((2, None), (3, "always")):
        model = partial(_with_tokenizer, "SpeechT5ForTextToSpeech", reduction_factor=step)
        data = _by_function(_speech, _speak)
        yield f"SpeechT5 by {step} frames", Case("text to speech", tiny.speecht5, model, data, "frames", None, needs)


def _with_tokenizer(name, processor, **settings):
    return tiny.model(name, processor.tokenizer, **settings)


def _joined(name, encoder, tokenizer):
    decoder = tiny.config("TrOCRConfig", tokenizer)
    configuration = getattr(tf, f"{name}Config").from_encoder_decoder_configs(encoder, decoder)
    configuration.decoder_start_token_id, configuration.pad_token_id = 2, tokenizer.pad_token_id
    return tiny.built(f"{name}Model", configuration)


def _vision_language_cases():
    padding = {"padding": "max_length", "max_length": 40}

    def trocr(processor):
        return _joined("VisionEncoderDecoder", tiny.config("ViTConfig", image_size=32), processor.tokenizer)

    lines = _by_function(lambda: {"image": _images(), "text": TEXTS}, _read)
    yield "TrOCR", Case("OCR", tiny.trocr, trocr, lines, "texts", padding)

    def llava(processor):
        vision = tiny.config("CLIPVisionConfig", image_size=32, patch_size=16)
        parts = {"vision_config": vision, "text_config": tiny.config("LlamaConfig", processor.tokenizer)}
        return tiny.built(
            "LlavaForConditionalGeneration", tf.LlavaConfig(**parts, image_token_index=processor.image_token_id)
        )

    def qwen2_vl(processor):
        rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "rope_theta": 10000.0}
        configuration = tf.Qwen2VLConfig(
            text_config=tiny.config("Qwen2VLTextConfig", processor.tokenizer, rope_parameters=rope).to_dict(),
            vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
            image_token_id=processor.image_token_id,
            vision_start_token_id=processor.tokenizer.convert_tokens_to_ids("<|vision_start|>"),
        )
        return tiny.built("Qwen2VLForConditionalGeneration", configuration)

    def mllama(processor):
        vision = {"image_size": 32, "patch_size": 16, "num_global_layers": 1, "attention_heads": 2}
        vision |= {"intermediate_layers_indices": [0], "vision_output_dim": 64}
        configuration = tf.MllamaConfig(
            vision_config=tiny.config("MllamaVisionConfig", **vision),
            text_config=tiny.config("MllamaTextConfig", processor.tokenizer, cross_attention_layers=[1]),
            image_token_index=processor.image_token_id,
        )
        model = tiny.built("MllamaForConditionalGeneration", configuration)
        for name, gate in model.named_parameters():
            if "cross_attn" in name and name.endswith("gate"):
                torch.nn.init.ones_(gate)  # They start at zero, which would hide the images.
        return model

    for name, processor, model, token in (
        ("Llava", tiny.llava, llava, "<image>"),
        ("Qwen2VL", tiny.qwen2_vl, qwen2_vl, "<|vision_start|><|image_pad|>"),
        ("Mllama", tiny.mllama, mllama, "<|image|>"),
    ):
        yield name, Case("vision-language", processor, model, _described(token, (1, 2, 1)), "next_tokens", padding)


def _contrastive_cases():
    def model(family, processor, **settings):
        text = tiny.config(f"{family}TextConfig", processor.tokenizer, **settings)
        vision = tiny.config(f"{family}VisionConfig", image_size=32, patch_size=16)
        configuration = getattr(tf, f"{family}Config")(text_config=text.to_dict(), vision_config=vision.to_dict())
        return tiny.built(f"{family}Model", configuration)

    data = _plain(lambda: {"image": _images(), "text": TEXTS})
    padding = {"padding": "max_length", "max_length": 64}
    yield "CLIPModel", Case("contrastive", tiny.clip, partial(model, "CLIP"), data, "pairs", padding, "left")
    siglip = partial(model, "Siglip", projection_size=32)
    yield "SiglipModel", Case("contrastive", tiny.siglip, siglip, data, "pairs", padding)


CASES = dict(
    [
        *_text_cases(),
        *_layout_cases(),
        *_image_cases(),
        *_speech_cases(),
        *_vision_language_cases(),
        *_contrastive_cases(),
    ],
)
