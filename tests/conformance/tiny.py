"""Tiny random models, and the processors that go with them."""

import copy
import functools

import transformers as tf

_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "pooler_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "hidden_dim", "ffn_dim", "d_inner", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "dim_feedforward", "moe_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("d_kv", "head_dim", "d_head"), 16),
    # Large weights make a token that should have been masked show in the outputs.
    **dict.fromkeys(("initializer_range", "init_std"), 0.2),
}


def config(name, tokenizer=None, **settings):
    """The configuration class `name`, made small and fitted to a tokenizer."""
    cls = getattr(tf, name)
    known = cls().to_dict()
    values = {key: value for key, value in _SMALL.items() if key in known}
    if tokenizer is not None:
        ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
        values.update({key: id for key, id in ids.items() if id is not None}, vocab_size=len(tokenizer))
    return cls(**{**values, **settings})


def model(name, tokenizer=None, **settings):
    cls = getattr(tf, name)
    return built(name, config(cls.config_class.__name__, tokenizer, **settings))


def built(name, configuration):
    tf.set_seed(0)
    return getattr(tf, name)(configuration).eval()


_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
# What these families need, besides the usual sizes, to be tiny and to have each of their kinds of layer.
_SETTINGS = {
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "FalconH1": {**_MAMBA, "mamba_d_ssm": 64},
    "RecurrentGemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "Qwen3Next": {
        **_EXPERTS,
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "shared_expert_intermediate_size"), 8),
        "layer_types": ["linear_attention", "full_attention"],
    },
    "Qwen3Moe": _EXPERTS,
    "Olmoe": _EXPERTS,
    "GptOss": {**_WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "Gemma2": _WINDOW,
    "Gemma3": _WINDOW,
    "Cohere2": _WINDOW,
    "Mistral": {"sliding_window": 4},
    "Starcoder2": {"sliding_window": 4},
}
#: Families in which a document sees the one before it in a pack. All but Bloom have recurrent or convolutional layers.
MIXING = ("Lfm2", "Jamba", "FalconH1", "RecurrentGemma", "Qwen3Next", "Bloom")
ADAPTERS = ("Lora", "PromptTuning", "PrefixTuning")


def language_model(family, tokenizer=None, **settings):
    name = "GPT2LMHeadModel" if family == "GPT2" else f"{family}ForCausalLM"
    return model(name, tokenizer, **{**_SETTINGS.get(family, {}), **settings})


def adapted(base, method):
    import peft

    settings = {"init_lora_weights": False} if method == "Lora" else {"num_virtual_tokens": 3}
    return peft.get_peft_model(base, getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **settings)).eval()


def resnet(stages=(1, 2, 3, 4)):
    names = [f"stage{stage}" for stage in stages]
    return tf.ResNetConfig(embedding_size=8, hidden_sizes=[32] * 4, depths=[1] * 4, out_features=names)


@functools.cache
def _loaded(name, loader):
    return getattr(tf, loader).from_pretrained(name)


def load(name, loader="AutoProcessor"):
    return copy.deepcopy(_loaded(name, loader))


def bert():
    return load("google-bert/bert-base-uncased", "AutoTokenizer")


def roberta():
    return load("FacebookAI/roberta-base", "AutoTokenizer")


def t5():
    return load("google-t5/t5-small", "AutoTokenizer")


def gpt2():
    tokenizer = load("openai-community/gpt2", "AutoTokenizer")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def smollm(*special):
    tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoTokenizer")
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def layoutlmv3():
    tokenizer = load("FacebookAI/roberta-base", "LayoutLMv3Tokenizer")
    return tf.LayoutLMv3Processor(tf.LayoutLMv3ImageProcessor(apply_ocr=False), tokenizer)


def wav2vec2(masks=False):
    processor = load("facebook/wav2vec2-base-960h")
    processor.feature_extractor.return_attention_mask = masks
    return processor


def whisper():
    processor = load("openai/whisper-tiny")
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    return processor


def trocr():
    return tf.TrOCRProcessor(tf.ViTImageProcessor(size={"height": 32, "width": 32}), roberta())


def speecht5():
    return tf.SpeechT5Processor(tf.SpeechT5FeatureExtractor(), t5())


def siglip():
    processor = load("google/siglip-base-patch16-224")
    processor.image_processor = tf.SiglipImageProcessor(size={"height": 32, "width": 32})
    return processor


def clip():
    return tf.CLIPProcessor(tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32), roberta())


def llava():
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    options = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return tf.LlavaProcessor(images, smollm("<image>"), **options)


def qwen2_vl():
    tokenizer = smollm("<|image_pad|>", "<|video_pad|>", "<|vision_start|>")
    return tf.Qwen2VLProcessor(tf.Qwen2VLImageProcessor(), tokenizer, tf.Qwen2VLVideoProcessor())


def qwen_vl(family):
    tokenizer = smollm("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    videos = tf.Qwen2VLVideoProcessor() if family == "Qwen2_5_VL" else tf.Qwen3VLVideoProcessor(patch_size=14)
    return getattr(tf, f"{family}Processor")(tf.Qwen2VLImageProcessor(), tokenizer, videos)


def smolvlm():
    processor = load("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor.image_processor.size = tf.image_utils.SizeDict(longest_edge=64)
    processor.image_processor.max_image_size = {"longest_edge": 32}
    processor.image_seq_len = 1
    return processor


def gemma3():
    tokenizer = smollm("<start_of_image>", "<end_of_image>", "<image_soft_token>")
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer._set_model_specific_special_tokens(names)
    return tf.Gemma3Processor(tf.Gemma3ImageProcessor(size={"height": 32, "width": 32}), tokenizer, image_seq_length=4)


def qwen2_audio():
    tokenizer = smollm("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    return tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(chunk_length=1), tokenizer)


def mllama():
    return tf.MllamaProcessor(tf.MllamaImageProcessor(size={"height": 32, "width": 32}), smollm("<|image|>"))
