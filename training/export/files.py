"""The files of an export. They start as the base model's own, so whatever opens that model opens the export."""

import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Resampling
from safetensors.torch import load_file
from torch import Tensor

from ...core.errors import GproError
from ...core.settings import AskSettings, ImageFit
from ...models.backbone.chat_template import THINKING_SWITCH, template_options
from ...models.backbone.linears import decoder_linears
from ...models.backbone.lora import SCALE, LoRALinear
from ...models.backbone.model import Backbone
from ...models.weights import save_weights

Adapters = Mapping[str, tuple[Tensor, Tensor]]
# From a decoder weight in the base's files to the values that it had in training.
AsTrained = Callable[[Tensor], Tensor]

_INDEX_FILE = "model.safetensors.index.json"
_PROCESSOR_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
)
# What each family's files put before the names that a checkpoint gives to the same weights.
_WRAPPERS = re.compile(r"^(?:(?:model|text_model|language_model)\.)*")
_VISION = re.compile(r"^(?:visual\.|(?=(?:vision_model|connector|vision_tower|embed_vision)\.))")
# By model type, the weights whose stored names differ by more than that.
_RENAMED = {
    "gemma4_unified": {
        "vision_embedder.patch_dense.weight": "embed_vision.patch_dense.weight",
        "embed_vision.embedding_projection.weight": "embed_vision.multimodal_embedder.embedding_projection.weight",
    }
}


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _read_config(path: Path) -> dict[str, Any]:
    """Without the note of which folder it was once loaded from."""

    def without_paths(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key not in ("_name_or_path", "name_or_path")}

    return dict(json.loads(path.read_bytes(), object_hook=without_paths))


def _image_settings(fit: ImageFit) -> dict[str, Any]:
    if fit.square:
        # Without splitting, the processor always resizes to one square. `do_resize` would resample before that too.
        tile = {"longest_edge": math.isqrt(fit.max_pixels)}
        sizes = {"size": tile, "max_image_size": tile}
        return sizes | {"do_resize": False, "do_image_splitting": False, "resample": Resampling.LANCZOS}
    if fit.fill:
        return {"max_soft_tokens": (tokens := fit.max_pixels // fit.multiple**2), "image_seq_length": tokens}
    if fit.multiple == 1:  # A stock model's processor was used as it is.
        return {}
    least, most = 4 * fit.multiple**2, fit.max_pixels
    sizes = {"size": {"shortest_edge": least, "longest_edge": most}}
    return sizes | {"min_pixels": least, "max_pixels": most, "do_resize": True, "resample": Resampling.BICUBIC}


def write_processor(base: Path, fit: ImageFit, out: Path) -> None:
    for name in _PROCESSOR_FILES:
        if not (base / name).is_file():
            continue
        if not name.endswith("config.json"):
            shutil.copyfile(base / name, out / name)
            continue
        config = _read_config(base / name)
        if name == "preprocessor_config.json":
            config |= _image_settings(fit)
        elif "image_processor" in config:  # Where transformers 5 saves the same settings.
            config["image_processor"] |= _image_settings(fit)
        write_json(out / name, config)


def chat_template(backbone: Backbone) -> str | None:
    """The template as gpro-data uses it, where the base model's files may not give that."""
    template: str = backbone.processor.chat_template
    if template_options(backbone.processor):
        return f"{{% set {THINKING_SWITCH} = {THINKING_SWITCH} | default(false) %}}{template}"
    return template if backbone.is_stock else None


def write_chat_template(template: str, out: Path) -> None:
    """As the only one, because programs differ in which of several they read."""
    (out / "chat_template.jinja").write_text(template, encoding="utf-8")
    (out / "chat_template.json").unlink(missing_ok=True)
    for path in out.glob("*_config.json"):
        write_json(path, {key: value for key, value in _read_config(path).items() if key != "chat_template"})


def generation_config(backbone: Backbone, ask: AskSettings) -> dict[str, Any]:
    """Greedy decoding as gpro-data does it. Qwen's own file samples, and penalises repeats."""
    model = backbone.family.model
    start = {"decoder_start_token_id": model.generation_config.decoder_start_token_id}
    return (start if model.config.is_encoder_decoder else {}) | {
        "do_sample": False,
        "repetition_penalty": 1.0,
        "max_new_tokens": ask.max_new_tokens,
        "eos_token_id": sorted(backbone.stop_tokens),
        "pad_token_id": backbone.tokenizer.pad_token_id,
        "suppress_tokens": backbone.banned_tokens,
    }


def merged_weight(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """In float32, so that the sum is rounded only once."""
    return weight.float().addmm(up.float(), down.float(), alpha=SCALE)


def write_merged(base: Path, trained_file: Path, as_trained: AsTrained, out: Path) -> None:
    """One file of the base at a time, with its names and its precision."""
    trained, files = load_file(trained_file), {"model.safetensors"}
    if (base / _INDEX_FILE).is_file():
        files = {Path(name).name for name in _read_config(base / _INDEX_FILE)["weight_map"].values()}
        shutil.copyfile(base / _INDEX_FILE, out / _INDEX_FILE)
    config = _read_config(base / "config.json")
    renamed = _RENAMED.get(config["model_type"], {})
    for file in sorted(files):
        weights = load_file(base / file)
        for stored_name, weight in weights.items():
            name = _WRAPPERS.sub("", stored_name)
            name = _VISION.sub("vision.", renamed.get(name, name))
            down, up = (name.removesuffix("weight") + f"lora_{part}.default.weight" for part in "AB")
            if name in trained:
                weights[stored_name] = trained.pop(name).to(weight.dtype)
            elif down in trained:
                start = weight if name.startswith("vision.") else as_trained(weight)
                weights[stored_name] = merged_weight(start, trained.pop(down), trained.pop(up)).to(weight.dtype)
        save_weights(out / file, weights, {"format": "pt"})
    if trained:
        raise GproError(f"The files in {base} have no weight that matches {min(trained)}. Nothing was exported.")
    write_json(out / "config.json", config)


def write_merged_stock(base: Path, adapters: Adapters, as_trained: AsTrained, out: Path) -> None:
    """Through transformers, which alone knows how such a model's files name and arrange its weights."""
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype="auto", trust_remote_code=False)
    in_decoder = decoder_linears(model)
    for name, (down, up) in adapters.items():
        weight = model.get_submodule(name).weight
        start = as_trained(weight.data) if name in in_decoder else weight.data
        weight.data = merged_weight(start, down, up).to(weight.dtype)
    model.generation_config = transformers.GenerationConfig()  # Saving refuses some that load.
    model.save_pretrained(out)
    write_json(out / "config.json", _read_config(out / "config.json"))
    for path in out.glob("*.safetensors"):
        shutil.copymode(out / "config.json", path)  # safetensors would leave them to their owner alone.


@torch.no_grad()
def adapters_of(backbone: Backbone) -> Adapters:
    """Each adapter's two matrices, by the name that transformers gives to the layer under it."""
    names = {id(weight): name.removesuffix(".weight") for name, weight in backbone.family.model.named_parameters()}
    return {
        names[id(layer.base_layer.weight)]: (
            layer.get_parameter("lora_A.default.weight").cpu(),
            layer.get_parameter("lora_B.default.weight").cpu(),
        )
        for layer in (*backbone.stack.modules(), *backbone.vision.modules())
        if isinstance(layer, LoRALinear)
    }


def write_adapter(adapters: Adapters, base_model: str, out: Path) -> None:
    weights = {
        f"base_model.model.{name}.lora_{part}.weight": matrix
        for name, matrices in adapters.items()
        for part, matrix in zip("AB", matrices, strict=True)
    }
    save_weights(out / "adapter_model.safetensors", weights, {"format": "pt"})
    (rank,) = {len(down) for down, _ in adapters.values()}
    config = {  # PEFT's own writer adds every field of its version, which older readers may not know.
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": SCALE * rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        # Whole names, because the decoder and the vision tower both have layers called q_proj or up_proj.
        "target_modules": list(adapters),
    }
    write_json(out / "adapter_config.json", config)
