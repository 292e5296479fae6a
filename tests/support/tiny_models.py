"""The real model and processor classes at a tiny size, with a tokenizer built here."""

import random

import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QWEN_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like those of the larger models, it trims the whole message and opens a thought unless it is told not to.
QWEN35_TEMPLATE = (
    "{% for message in messages %}{% set content %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endset %}"
    "{{ '<|im_start|>' + message.role + '\n' + content | trim + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
GEMMA_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}"
    "{% for part in message.content %}{{ '<|image|>' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "{{ '<turn|>\n' }}{% endfor %}{{ '<|turn>model\n' if add_generation_prompt }}"
)
SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}User:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}Assistant:"
)
LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: {% for part in message.content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text + ' ' }}{% endfor %}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)
DIGITS = "1234"
_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
_SHARED_TEXT_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "initializer_range",
    "pad_token_id",
)
_VISION_TOKEN_SETTINGS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


# Hidden size, FFN size, layers, heads, key heads, vocabulary, and whether the embeddings are tied.
QWEN_SIZES = {"3b": (2048, 11008, 36, 16, 2, 151936, True), "7b": (3584, 18944, 28, 28, 4, 152064, False)}


def byte_tokenizer(filler=0, tokens=QWEN_TOKENS, **names):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{number}" for number in range(filler)]
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens)
    names = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"} | names
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def tiny_qwen(seed=0, spread=0.2):
    """A random Qwen2.5-VL. Wide weights make its output depend on every position and pixel."""
    tokenizer = byte_tokenizer()
    ids = dict(zip(QWEN_TOKENS, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))
    config = hf.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer) + 9,  # Padded, as the real one is.
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 4096,
            "initializer_range": spread,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]},
            "bos_token_id": None,
            "eos_token_id": ids["<|im_end|>"],
            "pad_token_id": ids["<|endoftext|>"],
        },
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 64,
            "fullatt_block_indexes": [1],
            "initializer_range": spread,
        },
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
    )
    torch.manual_seed(seed)
    model = hf.Qwen2_5_VLForConditionalGeneration(config).eval()
    processor = hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=QWEN_TEMPLATE
    )
    return model, processor


def full_size_qwen(size, device):
    """Qwen2.5-VL-3B or 7B in bfloat16, with random weights. On the meta device it takes no memory."""
    hidden, ffn, layers, heads, key_heads, vocabulary, tied = QWEN_SIZES[size]
    tokenizer = byte_tokenizer(filler=151_400)
    ids = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    config = hf.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": vocabulary,
            "hidden_size": hidden,
            "intermediate_size": ffn,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "max_position_embeddings": 128_000,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        },
        vision_config={
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": hidden,
        },
        tie_word_embeddings=tied,
        **dict(zip(_VISION_TOKEN_SETTINGS, ids, strict=True)),
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    return model, hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=QWEN_TEMPLATE
    )


def tiny_qwen3():
    """A random Qwen3-VL, with the same tokenizer."""
    like, processor = tiny_qwen()
    text = {name: getattr(like.config.text_config, name) for name in _SHARED_TEXT_SETTINGS}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    config = hf.Qwen3VLConfig(
        text_config=text | {"head_dim": 16, "rope_parameters": rope},
        vision_config={
            "depth": 3,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 64,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0, 1],
            "initializer_range": 0.2,
        },
        **{name: getattr(like.config, name) for name in _VISION_TOKEN_SETTINGS},
    )
    model = hf.Qwen3VLForConditionalGeneration(config).eval()
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    images = hf.Qwen2VLImageProcessor(patch_size=16)
    return model, hf.Qwen3VLProcessor(images, processor.tokenizer, hf.Qwen3VLVideoProcessor(), QWEN_TEMPLATE)


def tiny_qwen35():
    """A random Qwen3.5, with three DeltaNet layers and one of attention."""
    like, processor = tiny_qwen3()
    text = {name: getattr(like.config.text_config, name) for name in _SHARED_TEXT_SETTINGS}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = hf.Qwen3_5Config(
        text_config=text | heads | {"linear_value_head_dim": 12, "head_dim": 16, "rope_parameters": rope},
        vision_config=vision | {"num_position_embeddings": 64, "initializer_range": 0.2},
        **{name: getattr(like.config, name) for name in _VISION_TOKEN_SETTINGS},
    )
    model = _with_uneven_norms(hf.Qwen3_5ForConditionalGeneration(config))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data -= 6  # Or the state would forget a token within the next few.
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    processor.chat_template = QWEN35_TEMPLATE
    return model, processor


def tiny_gemma4(like="e2b"):
    """A random Gemma 4 with the parts of the E2B, 12B or 31B model, and a window shorter than its prompts."""
    control = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|video|>", *GEMMA_TOKENS.values()]
    names = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "extra_special_tokens": GEMMA_TOKENS}
    tokenizer = byte_tokenizer(tokens=control, **names)
    text = {
        **_SMALL,
        "hidden_size": 64,
        "vocab_size": len(tokenizer),
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 75,
        "final_logit_softcapping": 5.0,
        "max_position_embeddings": 4096,
        **{name: getattr(tokenizer, name) for name in ("pad_token_id", "eos_token_id", "bos_token_id")},
    }
    if like == "e2b":
        text |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8}
        text |= {"vocab_size_per_layer_input": len(tokenizer)}
    else:
        text |= {"use_bidirectional_attention": "vision", "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    if like == "12b":
        prefix, vision = "Gemma4Unified", {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 300}
    else:
        prefix, text = "Gemma4", {"hidden_size_per_layer_input": 0} | text
        vision = _SMALL | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16}
        vision |= {"position_embedding_size": 900}
    config_class, model_class, processor_class, *parts = (
        getattr(hf, prefix + name)
        for name in (
            *("Config", "ForConditionalGeneration", "Processor"),
            *("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor"),
        )
    )
    ids = {f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{kind}|>") for kind in ("image", "video", "audio")}
    torch.manual_seed(0)
    config = config_class(text_config=text, vision_config=vision, initializer_range=0.2, **ids)
    model = _with_uneven_norms(model_class(config))
    for layer in model.get_decoder().layers:
        layer.layer_scalar.uniform_(0.6, 1)
    model.get_input_embeddings().weight.data *= 0.2  # Or, tied to the output layer, each token would repeat itself.
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<eos>", "<turn|>"])
    audio, images, videos = parts
    return model, processor_class(audio(), images(max_soft_tokens=70), tokenizer, videos(), GEMMA_TEMPLATE)


def _with_uneven_norms(model):
    """A norm that is left out or misplaced then shows."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def tiny_smolvlm():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>", "<fake_token_around_image>", "<global-img>"]})
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 64})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=SMOL_TEMPLATE)
    config = hf.Idefics3Config(
        text_config=_SMALL | {"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 1},
        vision_config=_SMALL | {"image_size": 64, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    return hf.Idefics3ForConditionalGeneration(config), processor


def _stock_model(config_class, tokenizer, image_token, decoder, vision, **settings):
    text = _SMALL | {"model_type": decoder, "vocab_size": len(tokenizer) + 3, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    config = config_class(text_config=text, vision_config=_SMALL | vision, **settings)
    config.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
    torch.manual_seed(0)
    return hf.AutoModelForImageTextToText.from_config(config).eval()


def tiny_llava():
    """Its chat template never ends a turn, and its image token is the marker that data sets use."""
    tokenizer = byte_tokenizer(tokens=["</s>", "<image>"], eos_token="</s>", pad_token=None)
    vision = {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16}
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = hf.LlavaProcessor(images, tokenizer, 16, "default", LLAVA_TEMPLATE, num_additional_image_tokens=1)
    return _stock_model(hf.LlavaConfig, tokenizer, "<image>", "llama", vision), processor


def tiny_internvl():
    """It cuts an image into as many tiles as suit its shape, and a turn does not end with the end of text."""
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    names |= {"video_token": "<video>"}
    tokenizer = byte_tokenizer(eos_token="<|endoftext|>", extra_special_tokens=names)
    template = QWEN_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<IMG_CONTEXT>")
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    processor = hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, template)
    vision = {"image_size": (32, 32), "patch_size": (8, 8)}
    return _stock_model(hf.InternVLConfig, tokenizer, "<IMG_CONTEXT>", "qwen2", vision), processor


def tiny_paligemma():
    """It has no chat template, reads its prompt both ways, and refuses a question without an image."""
    tokenizer = byte_tokenizer(
        tokens=["<pad>", "<eos>", "<bos>"], pad_token="<pad>", eos_token="<eos>", bos_token="<bos>"
    )
    images = hf.SiglipImageProcessor(size={"height": 32, "width": 32}, image_seq_length=4)
    processor = hf.PaliGemmaProcessor(images, tokenizer)
    vision = {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 16, "vision_use_head": False}
    model = _stock_model(hf.PaliGemmaConfig, tokenizer, "<image>", "gemma", vision, projection_dim=32)
    return model, processor


def save_guessing_student(folder, make=lambda: tiny_qwen(spread=0.02), steps=60):
    """A tiny model taught to answer anything with one of DIGITS, so that it is right now and then."""
    model, processor = make()
    optimizer, rng = torch.optim.AdamW(model.parameters(), 3e-3), random.Random(0)
    for _ in range(steps):
        images, texts = [], []
        for _ in range(8):
            images.append(Image.new("RGB", (56, 56), tuple(rng.choices(range(256), k=3))))
            question = "".join(rng.choices("abcdefghilmnorstuw 0123456789?.\n", k=rng.randint(5, 80)))
            turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
            prompt = processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
            texts.append(f"{prompt}{rng.choice(DIGITS)}<|im_end|>")
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
        labels = inputs["input_ids"].clone()
        labels[:, :-2] = -100
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # As Qwen ships them: greedy in effect, whatever temperature is asked for.
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.001, temperature=0.1, repetition_penalty=1.05)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
