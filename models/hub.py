"""Getting a model's files from the Hugging Face hub, without the network once they are cached."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import DryRunFileInfo, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open

from ..core.downloads import HUB_ERRORS, announce_download
from ..core.errors import GproError, first_line
from .checkpoint import DESCRIPTION_FILE

# No pickled weights, and none of the exports to other formats that some repositories also hold.
_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
_SECOND_COPY = "consolidated*"  # Mistral's models hold their weights twice.


class _HiddenBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _listed(hub_id: str, patterns: list[str]) -> list[DryRunFileInfo]:
    """Without the library's progress bars, which would speak of a dry run in the middle of a real download."""
    return snapshot_download(
        hub_id, allow_patterns=patterns, ignore_patterns=_SECOND_COPY, dry_run=True, tqdm_class=_HiddenBar
    )


@contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    try:
        yield
    except HUB_ERRORS as error:
        raise GproError(
            f"Cannot get the model {hub_id!r} from the hub: check its name, the network and `hf auth login`, "
            f"or give --model a folder ({first_line(error)})"
        ) from error


def config_file(location: str) -> Path:
    """The config.json of a folder or hub id."""
    if Path(location).is_dir():
        return Path(location) / "config.json"
    with _explained(location):
        cached = try_to_load_from_cache(location, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(location, "config.json"))


def checkpoint_folder(hub_id: str) -> Path | None:
    """A GPR checkpoint from the hub, downloaded first if need be. None if the repository holds no such thing."""
    if isinstance(try_to_load_from_cache(hub_id, "config.json"), str):
        return None
    try:
        hf_hub_download(hub_id, DESCRIPTION_FILE)
    except (*HUB_ERRORS, EntryNotFoundError):
        return None
    with _explained(hub_id):
        return Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.jsonl", "*.safetensors"]))


def model_folder(location: str) -> Path:
    """A folder with the whole model, downloaded first if need be."""
    if Path(location).is_dir():
        return Path(location)
    download = partial(snapshot_download, location, allow_patterns=_MODEL_FILES, ignore_patterns=_SECOND_COPY)
    with _explained(location):
        with suppress(LocalEntryNotFoundError):
            cached = Path(download(local_files_only=True))
            if _is_whole(cached):
                return cached
        files = _listed(location, _MODEL_FILES)
        announce_download(location, sum(file.file_size or 0 for file in files if file.will_download))
        return Path(download())


def parameter_count(location: str) -> int:
    """From the weights' headers alone, so that nothing large is fetched to learn that it will not fit."""
    folder = Path(location) if Path(location).is_dir() else config_file(location).parent
    if Path(location).is_dir() or _is_whole(folder):
        count = 0
        for path in set(folder.glob("*.safetensors")) - set(folder.glob(_SECOND_COPY)):
            try:
                with safe_open(path, "numpy") as file:
                    count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
            except SafetensorError as error:
                raise GproError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error
        return count
    with _explained(location):
        files = _listed(location, ["*.safetensors"])
    return sum(file.file_size or 0 for file in files) // 2  # Published weights are nearly always 16-bit.


def _is_whole(folder: Path) -> bool:
    """The cache also lists snapshots of which only some files were ever fetched."""
    index = folder / "model.safetensors.index.json"
    weights = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    any_of = [[name] for name in {"config.json", "tokenizer_config.json", *weights}]
    any_of += [
        ["tokenizer.json", "tokenizer.model", "vocab.json"],
        ["preprocessor_config.json", "processor_config.json"],
    ]
    return all(any((folder / name).is_file() for name in names) for names in any_of)
