"""What a model's name means, found without importing torch or loading weights."""

import difflib
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..core.environment import read_environment
from ..core.errors import GproError, UsageError
from ..core.layout import Layout, PathLike
from ..core.model_places import note_place, noted_places
from ..core.settings import AskSettings, ImageFit
from ..prompts.templates import builtin_template, resolve_student_prompt
from .checkpoint import DESCRIPTION_FILE, read_checkpoint_description
from .hub import checkpoint_folder, config_file, parameter_count


class Alias(NamedTuple):
    hub_id: str
    model_type: str
    billions: float  # Of parameters.


ALIASES = {
    "qwen2.5-vl-3b": Alias("Qwen/Qwen2.5-VL-3B-Instruct", "qwen2_5_vl", 3.8),
    "qwen2.5-vl-7b": Alias("Qwen/Qwen2.5-VL-7B-Instruct", "qwen2_5_vl", 8.3),
    "qwen2.5-vl-32b": Alias("Qwen/Qwen2.5-VL-32B-Instruct", "qwen2_5_vl", 33.5),
    "qwen2.5-vl-72b": Alias("Qwen/Qwen2.5-VL-72B-Instruct", "qwen2_5_vl", 73.4),
    "qwen3-vl-2b": Alias("Qwen/Qwen3-VL-2B-Instruct", "qwen3_vl", 2.1),
    "qwen3-vl-4b": Alias("Qwen/Qwen3-VL-4B-Instruct", "qwen3_vl", 4.4),
    "qwen3-vl-8b": Alias("Qwen/Qwen3-VL-8B-Instruct", "qwen3_vl", 8.8),
    "qwen3.5-0.8b": Alias("Qwen/Qwen3.5-0.8B", "qwen3_5", 0.87),
    "qwen3.5-2b": Alias("Qwen/Qwen3.5-2B", "qwen3_5", 2.3),
    "qwen3.5-4b": Alias("Qwen/Qwen3.5-4B", "qwen3_5", 4.7),
    "qwen3.5-9b": Alias("Qwen/Qwen3.5-9B", "qwen3_5", 9.7),
    "qwen3.5-27b": Alias("Qwen/Qwen3.5-27B", "qwen3_5", 27.8),
    "gemma-4-e2b": Alias("google/gemma-4-E2B-it", "gemma4", 5.1),
    "gemma-4-e4b": Alias("google/gemma-4-E4B-it", "gemma4", 8.0),
    "gemma-4-12b": Alias("google/gemma-4-12B-it", "gemma4_unified", 12.0),
    "gemma-4-31b": Alias("google/gemma-4-31B-it", "gemma4", 31.3),
    "smolvlm-256m": Alias("HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3", 0.26),
    "smolvlm2-500m": Alias("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", "smolvlm", 0.51),
}
FAMILY_NAMES = "Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 4 or SmolVLM"
_IMAGE_TOKENS = 1280
GEMMA_IMAGE_TOKENS = (70, 140, 280, 560, 1120)  # The budgets that it was trained with.
# How each family sizes images, by transformers' name for it. `multiple` is the side of one image token.
_IMAGE_FITS = {
    **dict.fromkeys(("idefics3", "smolvlm"), ImageFit(max_pixels=512**2, square=True)),
    "qwen2_5_vl": ImageFit(max_pixels=_IMAGE_TOKENS * 28**2, multiple=28),
    **dict.fromkeys(("qwen3_vl", "qwen3_5"), ImageFit(max_pixels=_IMAGE_TOKENS * 32**2, multiple=32)),
    **dict.fromkeys(("gemma4", "gemma4_unified"), ImageFit(max_pixels=280 * 48**2, multiple=48, fill=True)),
}
FOUR_BIT = " in 4 bits"
# Smaller models fit every GPU as they are.
_LEAST_PACKED_PARAMETERS = 2e9
LATEST_CHECKPOINT = "latest"


class UnknownFamily(GproError):
    pass


@dataclass(frozen=True)
class ModelSpec:
    name: str  # Shown to the user and stored with results.
    location: str  # The hub id or absolute folder that finds it again.
    identity: str  # Differs whenever the weights do, and survives moving a folder.
    ask: AskSettings  # How it is asked unless the user says otherwise.
    base: "ModelSpec | None" = None  # For a GPR checkpoint, the model under it.
    slow_paths: bool = False  # Whether a checkpoint's GPR modules are used.
    feature_folder: Path | None = field(default=None, compare=False)  # Where its image features are cached.
    is_stock: bool = False  # It is of no family, so it runs through transformers' own code and has no GPR modules.

    @property
    def four_bit(self) -> bool:
        return self.identity.endswith(FOUR_BIT)

    @property
    def weights_identity(self) -> str:
        """The same in any precision."""
        return self.identity.removesuffix(FOUR_BIT)

    @property
    def parameters(self) -> float:
        plain = self.base or self
        return ALIASES[plain.name].billions * 1e9 if plain.name in ALIASES else parameter_count(plain.location)

    def in_four_bits(self, on: bool) -> "ModelSpec":
        """It answers differently then, so its results are stored apart."""
        if on and find_spec("bitsandbytes") is None:
            raise GproError(
                f'{self.name} is set to run in 4 bits. In the project\'s folder, run: pip install ".[4bit]"'
            )
        return replace(
            self, identity=self.weights_identity + FOUR_BIT * on, base=self.base and self.base.in_four_bits(on)
        )

    def fitted_to_gpu(self, *, for_lora: bool = False) -> "ModelSpec":
        """In 4 bits if GPRO_BITS says so, or if a GPU is too small for it otherwise and bitsandbytes is installed."""
        if self.base and read_checkpoint_description(Path(self.location)).tune == "full":
            return self
        if bits := read_environment().bits:
            return self.in_four_bits(bits == "4")
        if self.four_bit or find_spec("bitsandbytes") is None or self.parameters < _LEAST_PACKED_PARAMETERS:
            return self
        from .devices import outgrows_gpu  # Only now does the answer need torch.

        return self.in_four_bits(outgrows_gpu(self.parameters, for_lora=for_lora))

    def with_slow_paths(self, on: bool | None) -> "ModelSpec":
        """None leaves them as they are."""
        if on is None or on == self.slow_paths:
            return self
        if self.base is None or not read_checkpoint_description(Path(self.location)).paths:
            raise UsageError(f"{self.name} has no GPR modules, so it has no slow paths to switch on.")
        identity = _fingerprint(Path(self.location), slow_paths_off=not on)
        return replace(self, slow_paths=on, identity=identity).in_four_bits(self.four_bit)

    def asked(
        self, prompt: str | None = None, max_new_tokens: int | None = None, max_pixels: int | None = None
    ) -> AskSettings:
        """This model's settings with the user's overrides."""
        fit = self.ask.image_fit
        if max_pixels is not None and max_pixels != fit.max_pixels:
            if fit.square:
                raise UsageError(f"{self.name} sees every image at one fixed size. Leave out --max-pixels.")
            budgets = [tokens * fit.multiple**2 for tokens in (GEMMA_IMAGE_TOKENS if fit.fill else [4])]
            if max_pixels < budgets[0]:
                raise UsageError(f"Give --max-pixels an area of at least {budgets[0]:,} pixels.")
            if fit.fill:
                max_pixels = max(budget for budget in budgets if budget <= max_pixels)
            fit = fit.model_copy(update={"max_pixels": max_pixels})
        if max_new_tokens is not None and max_new_tokens < 1:
            raise UsageError("--max-new-tokens must be at least 1.")
        return AskSettings(
            prompt=self.ask.prompt if prompt is None else resolve_student_prompt(prompt),
            max_new_tokens=max_new_tokens or self.ask.max_new_tokens,
            image_fit=fit,
        )


def resolve_model(model: PathLike, layout: Layout, *, base: PathLike | None = None) -> ModelSpec:
    """Resolve an alias, a hub id, a model folder, a checkpoint folder or `latest`."""
    spec = _resolve(os.fspath(model), layout, base).fitted_to_gpu()
    under = spec.base and replace(spec.base, feature_folder=layout.features)
    return replace(spec, base=under, feature_folder=layout.features)


def _resolve(name: str, layout: Layout, base: PathLike | None) -> ModelSpec:
    if name == LATEST_CHECKPOINT:
        if (latest := layout.checkpoints.latest()) is None:
            raise GproError(f"{layout.root} has no checkpoint yet. Run `gpro-data train` first.")
        name = str(latest)
    folder = Path(name).expanduser()
    if (folder / DESCRIPTION_FILE).is_file():
        return _checkpoint(folder.resolve(), base)
    if _is_hub_id(name) and not _alias_of(name) and (downloaded := checkpoint_folder(name)):
        return replace(_checkpoint(downloaded, base), name=name)
    return _plain_model(name)


def resolve_served_model(name: str) -> tuple[ModelSpec, bool]:
    """A model behind a server, and whether it is known to be one that can be trained.

    Its identity is not that of the same weights run here: a server may quantise them or tile images.
    """
    if (Path(name).expanduser() / DESCRIPTION_FILE).is_file() or name == LATEST_CHECKPOINT:
        raise UsageError("Other servers have no GPR layers, so they cannot run a checkpoint. Leave out --server.")
    if _alias_of(name) or (Path(name).expanduser() / "config.json").is_file():
        with suppress(UnknownFamily):
            spec = _plain_model(name)
            return replace(spec, identity=f"served {spec.identity}"), True
    return ModelSpec(name, name, f"served {name}", _default_ask({})), False


def _alias_of(name: str) -> str | None:
    return next((alias for alias, known in ALIASES.items() if name.lower() in (alias, known.hub_id.lower())), None)


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith((".", "/", "~")) and not Path(name).exists()


def _plain_model(name: str) -> ModelSpec:
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        folder = folder.resolve()
        config = _read_config(str(folder))
        return _described(str(folder), str(folder), _fingerprint(folder), config)
    if (alias := _alias_of(name)) is not None:
        hub_id, model_type, _ = ALIASES[alias]
        return _described(alias, hub_id, hub_id, {"model_type": model_type})
    if folder.is_dir():
        raise UsageError(f"{folder} holds no config.json or {DESCRIPTION_FILE}. Give --model a model's own folder.")
    if _is_hub_id(name):
        return _described(name, name, name, _read_config(name))
    close = difflib.get_close_matches(name.lower(), ALIASES, n=1, cutoff=0.7)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UsageError(f"Unknown model {name!r}.{hint} Give one of {', '.join(ALIASES)}, a hub id or a folder.")


def _base_of(checkpoint: Path, given: PathLike | None) -> ModelSpec:
    description = read_checkpoint_description(checkpoint)
    named, identity = description.base_model, description.base_identity
    places = [*noted_places(checkpoint.parent, identity), named] if given is None else [os.fspath(given)]
    others = []
    for place in places:
        with suppress(UsageError):
            base = _plain_model(place)
            # A folder's weights can be told from another folder's, but not from a hub id's. So a hub model stands in
            # for a folder only if the user chose it, and not because the folder was named like an alias.
            chosen_on_hub = "/" in base.identity and (given is not None or "/" in place)
            if base.identity == identity or "/" in identity or chosen_on_hub:
                if given is not None:
                    note_place(checkpoint.parent, identity, base.location)
                return base
            others += [base.location] * ("/" not in base.identity)
    if others:
        raise GproError(f"{others[0]} is not the model that this checkpoint was trained on. Restore that one.")
    raise GproError(
        f"This checkpoint's base model, {named}, was not found. Put its folder or hub id under base_model in "
        f"{checkpoint / DESCRIPTION_FILE}, or give it to gpro_data.load as `base`."
    )


def _checkpoint(folder: Path, given_base: PathLike | None) -> ModelSpec:
    base, description = _base_of(folder, given_base), read_checkpoint_description(folder)
    return replace(
        base,
        name=str(folder),
        location=str(folder),
        identity=_fingerprint(folder, slow_paths_off=not description.slow_paths),
        ask=description.ask,
        base=base,
        slow_paths=description.slow_paths and bool(description.paths),
    ).in_four_bits(description.four_bit)


def family_of(config: Mapping[str, Any]) -> str | None:
    """A model's family, from its config.json. Experts would make the decode loop wait for the device at each layer."""
    has_experts = (config.get("text_config") or {}).get("enable_moe_block")
    return config["model_type"] if config.get("model_type") in _IMAGE_FITS and not has_experts else None


def _read_config(location: str) -> dict[str, Any]:
    try:
        config = dict(json.loads(config_file(location).read_bytes()))
    except (ValueError, TypeError) as error:
        raise GproError(f"The config.json of {location} is not JSON. Copy the model again.") from error
    if family_of(config) is None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as RUNNABLE

        if config.get("model_type") not in RUNNABLE:
            raise UnknownFamily(
                f"{location} is of type {config.get('model_type')!r}, which transformers does not know as an "
                "image-text model. Use its transformers version (often named -hf), or serve it and give --server URL."
            )
    return config


def _described(name: str, location: str, identity: str, config: Mapping[str, Any]) -> ModelSpec:
    return ModelSpec(name, location, identity, _default_ask(config), is_stock=family_of(config) is None)


def _default_ask(config: Mapping[str, Any]) -> AskSettings:
    # A stock model's processor does its own resizing, after this.
    fit = _IMAGE_FITS.get(family_of(config) or "", ImageFit(max_pixels=_IMAGE_TOKENS * 28**2))
    if fit.square:
        tile = config.get("vision_config", {}).get("image_size", 512)
        fit = fit.model_copy(update={"max_pixels": tile * tile})
        return AskSettings(prompt=builtin_template("plain"), max_new_tokens=128, image_fit=fit)
    cap = 2048
    if family_of(config) is None:  # Older models have short contexts, most of which their images need.
        cap = min(cap, (config.get("text_config") or config).get("max_position_embeddings", 4 * cap) // 4)
    return AskSettings(prompt=builtin_template("think"), max_new_tokens=cap, image_fit=fit)


def _fingerprint(folder: Path, *, slow_paths_off: bool = False) -> str:
    """Hash the description and 256 stretches of each weights file: hashing 150 GB whole would take minutes."""
    weights = sorted(folder.glob("*.safetensors"))
    if not weights:
        raise GproError(f"{folder} holds no .safetensors weights. Finish copying it, or convert its weights.")
    digest = hashlib.sha256()
    if (folder / DESCRIPTION_FILE).is_file():
        described = read_checkpoint_description(folder)
        digest.update(f"{described.base_identity} {'off' if slow_paths_off else described.sample_routes}".encode())
    else:
        digest.update((folder / "config.json").read_bytes())
    for path in weights:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // 256, 65536)):
                file.seek(start)
                digest.update(file.read(65536))
    return digest.hexdigest()[:24]
