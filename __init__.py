"""Mine a vision-language model's failures, label their cause, and train GPR modules on them.

Each stage is a function here. They are imported on first use, so that `import gpro_data` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attribution.attribute import attribute as attribute
    from .attribution.audit import audit_teacher as audit_teacher
    from .core.errors import GproError as GproError
    from .curation.curriculum.build import build_curriculum as build_curriculum
    from .curation.download import download as download
    from .curation.mining import mine as mine
    from .curation.sources.ingest import ingest as ingest
    from .curation.sources.ingest import remove_source as remove_source
    from .data.charts import write_charts as write_charts
    from .evaluation.evaluate import evaluate as evaluate
    from .evaluation.scores import compare as compare
    from .models.assistant import load as load
    from .models.loader import ModelLoader as ModelLoader
    from .pipeline.improve import improve as improve
    from .reporting.queries import sql as sql
    from .reporting.report import report as report
    from .reporting.status import status as status
    from .store.selection import RowSelection as RowSelection
    from .training.config import TrainConfig as TrainConfig
    from .training.export.build import export as export
    from .training.run import train as train

_MODULES = {
    "GproError": "core.errors",
    "ModelLoader": "models.loader",
    "RowSelection": "store.selection",
    "TrainConfig": "training.config",
    "attribute": "attribution.attribute",
    "audit_teacher": "attribution.audit",
    "build_curriculum": "curation.curriculum.build",
    "compare": "evaluation.scores",
    "download": "curation.download",
    "evaluate": "evaluation.evaluate",
    "export": "training.export.build",
    "improve": "pipeline.improve",
    "ingest": "curation.sources.ingest",
    "load": "models.assistant",
    "mine": "curation.mining",
    "remove_source": "curation.sources.ingest",
    "report": "reporting.report",
    "sql": "reporting.queries",
    "status": "reporting.status",
    "train": "training.run",
    "write_charts": "data.charts",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
