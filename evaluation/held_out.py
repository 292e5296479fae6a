"""Comparing a checkpoint with its base on the workspace's held-out rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.errors import GproError
from ..core.layout import Layout, PathLike
from ..inference.backends import Engine
from ..inference.runner import answer_once
from ..models.catalog import resolve_model
from ..store.database import Store
from ..store.runs import Purpose, Run
from ..store.sources import QuestionMaker
from .scores import Difference, Score, paired_difference, score_attempts

if TYPE_CHECKING:
    from ..models.loading import ModelLoader


@dataclass(frozen=True)
class Comparison:
    before: Score
    after: Score
    difference: Difference


def compare_with_base(
    checkpoint: PathLike, *, workspace: PathLike | None = None, loader: "ModelLoader | None" = None
) -> Comparison:
    """Both answer greedily, with the prompt, pixels and token cap that the checkpoint was trained with."""
    store = Store(Layout.at(workspace))
    trained = resolve_model(checkpoint, store.layout)
    if trained.base is None:
        raise GproError(f"{trained.name} is not a GPR checkpoint, so it has no base to be compared with.")
    rows = store.rows("FROM samples WHERE held_out ORDER BY group_id, sample_id")
    questions = list(map(QuestionMaker(store), rows))

    scores = []
    for spec in (trained.base, trained):
        run = Run(
            purpose=Purpose.EVALUATE,
            model=spec.name,
            location=spec.location,
            identity=spec.identity,
            ask=trained.ask,
        )
        attempts = answer_once(store, run, Engine(spec, loader=loader).start, questions, "Evaluating")
        if not (answered := [attempt for attempt in attempts if attempt is not None]):
            raise GproError("No held-out row could be asked. Reserve some with `gpro-data ingest --holdout 0.1`.")
        scores.append(score_attempts(spec.name, answered))
    before, after = scores
    return Comparison(before, after, paired_difference(before, after, {r["sample_id"]: r["group_id"] for r in rows}))
