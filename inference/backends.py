"""Starting the back end that a run is to be answered by."""

from typing import TYPE_CHECKING

from ..models.catalog import ModelSpec
from .tasks import Backend

if TYPE_CHECKING:
    from ..models.loading import ModelLoader


def start_backend(spec: ModelSpec, loader: "ModelLoader | None") -> Backend:
    from .local import LocalBackend  # Imports torch, which a run with nothing to do should not wait for.

    return LocalBackend(spec, loader)
