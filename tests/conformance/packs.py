"""Packs that share prefixes, and packs with media, held to the summed loss and the gradients of their rows alone."""

from functools import partial

import numpy as np
import torch
import transformers as tf
from datasets import Dataset
from support.data import clip, make_image

from conformance import cases, tiny
from procfeatures import Collator, loader, map_with_processor, pack, with_format

LANGUAGE_MODELS = (
    *("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma", "Gemma2", "Gemma3", "Phi3", "Olmo2"),
    *("Olmoe", "Granite", "Cohere2", "SmolLM3", "Starcoder2", "GptOss", "GPT2", "GPTNeoX", "OPT"),
)
SMALL = {"vocab_size": 200, "pad_token_id": 0}


def rows_with_prefixes(seed=0):
    """Two system prompts, answers that start alike, a row that continues another, and a row that shares nothing."""
    random = np.random.default_rng(seed)
    systems = [random.integers(3, 200, 12).tolist() for _ in range(2)]
    pairs = [
        (systems[n % 2] + random.integers(3, 5, 3).tolist(), random.integers(3, 6, n + 2).tolist()) for n in range(7)
    ]
    pairs += [pairs[0], ([*pairs[1][0], *pairs[1][1], 9, 8], [7, 3]), ([150], [151, 3])]
    ids = [prompt + answer for prompt, answer in pairs]
    return with_format(Dataset.from_dict({"input_ids": ids, "labels": [[-100] * len(p) + a for p, a in pairs]}))


def loss_and_gradients(model, batches):
    model.zero_grad()
    total = 0
    for batch in batches:
        loss = model(**batch).loss * (batch["labels"][:, 1:] != -100).sum()
        loss.backward()
        total += loss.item()
    return total, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def assert_trains_alike(model, batches, expected):
    loss, gradients = loss_and_gradients(model, batches)
    assert abs(loss - expected[0]) < 1e-5 * expected[0], f"the summed loss is {loss}, and {expected[0]} alone"
    error = float((gradients - expected[1]).abs().max() / expected[1].abs().max())
    assert error < 2e-4, f"the gradients are off by {error:.2g} of their size"


def _language(family, attention):
    rows = rows_with_prefixes()
    model = tiny.language_model(family, **SMALL, attn_implementation=attention)
    expected = loss_and_gradients(model, ({name: value[None] for name, value in row.items()} for row in rows))
    for shares in (True, False):
        packs = pack(rows, 48, share_prefixes=shares)
        for size, options in ((2, {"pad_to_multiple_of": 8}), (3, {"padding_free": True})):
            collator = Collator(packs, None, model=model, **options)
            assert_trains_alike(model, loader(packs, batch_size=size, collate_fn=collator), expected)


def _text(name, processor, **settings):
    return tiny.config(name, processor.tokenizer, **settings).to_dict()


def _qwen(family, processor):
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "rope_theta": 10000.0}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
    vision |= {"fullatt_block_indexes": [1]} if family == "Qwen2_5_VL" else {"deepstack_visual_indexes": [0]}
    configuration = getattr(tf, f"{family}Config")(
        text_config=_text(f"{family}TextConfig", processor, rope_parameters=rope),
        vision_config={**vision, "patch_size": 14},
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        vision_start_token_id=processor.tokenizer.convert_tokens_to_ids("<|vision_start|>"),
    )
    return tiny.built(f"{family}ForConditionalGeneration", configuration)


def _smolvlm(processor):
    vision = tiny.config("SmolVLMVisionConfig", image_size=32, patch_size=16).to_dict()
    settings = {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": 2}
    configuration = tf.SmolVLMConfig(text_config=_text("LlamaConfig", processor), vision_config=vision, **settings)
    return tiny.built("SmolVLMForConditionalGeneration", configuration)


def _gemma3(processor):
    layers = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    configuration = tf.Gemma3Config(
        text_config=_text("Gemma3TextConfig", processor, **layers),
        vision_config=tiny.config("SiglipVisionConfig", image_size=32, patch_size=8).to_dict(),
        mm_tokens_per_image=4,
        image_token_index=processor.tokenizer.image_token_id,
    )
    model = tiny.built("Gemma3ForConditionalGeneration", configuration)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # It starts at zero.
    return model


def _qwen2_audio(processor):
    configuration = tf.Qwen2AudioConfig(
        audio_config=tiny.config("Qwen2AudioEncoderConfig", num_mel_bins=80, max_source_positions=50).to_dict(),
        text_config=_text("Qwen2Config", processor),
        audio_token_index=processor.audio_token_id,
    )
    return tiny.built("Qwen2AudioForConditionalGeneration", configuration)


_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
#: For each model: its processor, the model, and the text that stands for one image or clip.
MEDIA_MODELS = {
    "SmolVLM": (tiny.smolvlm, _smolvlm, "<image>"),
    "Qwen2VL": (tiny.qwen2_vl, cases.CASES["Qwen2VL"].model, "<|vision_start|><|image_pad|>"),
    "Qwen2_5_VL": (partial(tiny.qwen_vl, "Qwen2_5_VL"), partial(_qwen, "Qwen2_5_VL"), _QWEN_IMAGE),
    "Qwen3VL": (partial(tiny.qwen_vl, "Qwen3VL"), partial(_qwen, "Qwen3VL"), _QWEN_IMAGE),
    "Gemma3": (tiny.gemma3, _gemma3, "<start_of_image>"),
    "Llava": (tiny.llava, cases.CASES["Llava"].model, "<image>"),
    "Qwen2Audio": (tiny.qwen2_audio, _qwen2_audio, "<|audio_bos|><|AUDIO|><|audio_eos|>"),
}


def rows_with_media(name, counts=(1, 0, 2, 1, 0, 1), **options):
    """The processor, the model, and mapped rows with so many images or clips each."""
    make_processor, make_model, token = MEDIA_MODELS[name]
    processor = make_processor()
    texts = [f"See {token * count} {cases.TEXTS[row % 3]}" for row, count in enumerate(counts)]
    if name == "Qwen2Audio":
        clips = [[clip(0.3 + 0.1 * row, seed=row + n) for n in range(count)] for row, count in enumerate(counts)]
        media = {"audio": [[{"array": each, "sampling_rate": 16000} for each in row] for row in clips]}
    else:
        sizes = [(56 + 28 * (row % 3), 84) for row in range(len(counts))]
        media = {
            "images": [[make_image(*sizes[row], 9 * row + n) for n in range(count)] for row, count in enumerate(counts)]
        }
    rows = map_with_processor(Dataset.from_dict({"text": texts, **media}), processor, labels="all", **options)
    return processor, make_model(processor), rows


def assert_packs_train_alike(processor, model, rows):
    alone = Collator(rows, processor)
    expected = loss_and_gradients(model, (alone([row]) for row in rows))
    length = 2 * max(len(ids) for ids in rows["input_ids"])
    for source in (rows.shuffle(seed=0), rows.to_iterable_dataset()):
        packs = pack(source, length)
        assert 1 < len(list(packs)) < len(rows)
        for size, options in ((1, {}), (2, {"pad_to_multiple_of": 8}), (3, {"padding_free": True})):
            collator = Collator(packs, processor, model=model, **options)
            assert_trains_alike(model, loader(packs, batch_size=size, collate_fn=collator), expected)


def _media(name, **options):
    assert_packs_train_alike(*rows_with_media(name, **options))


def _media_model_on_text(name):
    processor, model, _ = rows_with_media(name)
    rows = rows_with_prefixes()
    expected = loss_and_gradients(model, ({name: value[None] for name, value in row.items()} for row in rows))
    for shares in (False,) if name == "Qwen2Audio" else (True, False):  # Its loss cannot read a mask with four axes.
        packs = pack(rows, 48, share_prefixes=shares)
        assert_trains_alike(model, [Collator(packs, processor, model=model)(list(packs))], expected)


CASES = {
    f"{family} packs": {
        attention: partial(_language, family, attention)
        for attention in (("eager",) if family in ("GptOss", "Gemma2") else ("sdpa", "eager"))
    }
    for family in LANGUAGE_MODELS
}
CASES |= {
    f"{name} packs with media": {
        "mixed rows": partial(_media, name),
        "one each, compact": partial(_media, name, counts=(1,) * 5, compact=True),
        "text only": partial(_media_model_on_text, name),
    }
    for name in MEDIA_MODELS
}


def check(name):
    """What went wrong in each way of packing. It is empty if the case conforms."""
    faults = {}
    for way, run in CASES[name].items():
        try:
            run()
        except Exception as error:
            faults[way] = f"{type(error).__name__}: {error}"
    return faults
