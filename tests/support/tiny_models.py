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
DIGITS = "1234"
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


def byte_tokenizer(filler=0):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{number}" for number in range(filler)]
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(QWEN_TOKENS)
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>")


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


def save_guessing_student(folder):
    """A tiny Qwen2.5-VL taught to answer anything with one of DIGITS, so that it is right now and then."""
    model, processor = tiny_qwen(spread=0.02)
    optimizer, rng = torch.optim.AdamW(model.parameters(), 3e-3), random.Random(0)
    for _ in range(60):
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
