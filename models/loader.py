"""Sharing one loaded model between stages. Free of torch until a model is needed."""

from pathlib import Path
from typing import TYPE_CHECKING

from .catalog import ModelSpec
from .checkpoint import read_checkpoint_description

if TYPE_CHECKING:
    from .backbone.prefill import PromptReader
    from .policy import Policy


class ModelLoader:
    """Keeps the last base model loaded. Give one loader to several stages, and they share its weights and
    the image features and prompts that it has already read."""

    def __init__(self) -> None:
        self._loaded: dict[str, PromptReader] = {}

    def load(self, spec: ModelSpec, *, to_change: bool = False) -> "Policy":
        """A model that is loaded `to_change` is the caller's alone."""
        from .devices import release_gpu_memory
        from .policy import load_policy, load_reader

        has_own_layers = spec.base is None or read_checkpoint_description(Path(spec.location)).tune == "full"
        key = (spec if has_own_layers else spec.base or spec).identity
        if key not in self._loaded:
            self._loaded.clear()
            release_gpu_memory()
            self._loaded[key] = load_reader(spec)
        return load_policy(spec, self._loaded.pop(key) if to_change else self._loaded[key])
