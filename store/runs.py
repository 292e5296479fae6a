"""Runs: a model, asked in one way for one purpose."""

from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

from ..core.errors import GproError
from ..core.hashing import content_key
from ..core.layout import PathLike
from ..core.settings import AskSettings, StrictModel
from .database import Store

ON_VLLM = " on vLLM"  # Ends the identity of an evaluation's run that vLLM answered.


class Purpose(StrEnum):
    """Only what is mined can reach a curriculum."""

    MINE = "mine"
    PROBE = "probe"
    EVALUATE = "evaluate"
    TEACH = "teach"


class Run(StrictModel):
    purpose: Purpose
    model: str
    location: str
    identity: str
    ask: AskSettings
    temperature: float = 1.0
    seed: int = 0
    # Where it was served, for probes to find it again. Empty for a model run here.
    servers: tuple[str, ...] = ()
    # Tells apart the models that were served under one name.
    variant: int = 0
    # Whether a vLLM that was started for it answered last. It sees the same weights and pixels, so the run is the same.
    by_vllm: bool = False

    @property
    def run_id(self) -> str:
        """Not of the model's name or place, which can change while its weights do not."""
        identity = variant_name(self.identity, self.variant)
        return content_key(self.purpose, identity, self.ask.model_dump(), self.temperature, self.seed)[:12]

    @property
    def greedy_key(self) -> str:
        """All that a greedy answer depends on, if it ends before the token cap."""
        ask = self.ask.model_dump(exclude={"max_new_tokens"})
        return content_key(self.purpose, self.identity, self.variant, ask)


def variant_name(name: str, variant: int) -> str:
    """The first model that is served under a name keeps that name."""
    return f"{name} #{variant + 1}" if variant else name


def now() -> str:
    return datetime.now(UTC).replace(tzinfo=None).isoformat()


def save_run(store: Store, run: Run, *, as_latest: bool = True) -> None:
    """Unless it is to be the latest, a known run keeps its place among the others, and a new one goes before all."""
    used_at = now()
    if not as_latest:
        query = "SELECT coalesce(max(used_at) FILTER (run_id = ?), min(used_at) - INTERVAL 1 SECOND) AS used FROM runs"
        used_at = str(store.rows(query, [run.run_id])[0]["used"] or used_at)
    store.write(
        runs=[
            {
                "run_id": run.run_id,
                "purpose": run.purpose,
                "model": run.model,
                "settings": run.model_dump_json(),
                "used_at": used_at,
            }
        ]
    )


def is_known(store: Store, run: Run) -> bool:
    return bool(store.rows("FROM runs WHERE run_id = ?", [run.run_id]))


def answered_runs(store: Store, purpose: Purpose) -> list[Run]:
    """The latest first."""
    query = "SELECT settings FROM runs SEMI JOIN responses USING (run_id) WHERE purpose = ? ORDER BY used_at DESC"
    return [Run.model_validate_json(row["settings"]) for row in store.rows(query, [purpose])]


def mined_run(store: Store, model: PathLike | None = None) -> Run:
    """The latest mining run that has answers, of any model or of the one named (or a run's id)."""
    rows = store.rows(
        "SELECT settings FROM runs SEMI JOIN results USING (run_id) WHERE purpose = 'mine' ORDER BY used_at DESC"
    )
    runs = [Run.model_validate_json(row["settings"]) for row in rows]
    if not runs:
        raise GproError(f"Nothing has been mined in {store.layout.root} yet. Run `gpro-data mine` first.")
    if model is None:
        return runs[0]
    path = store.layout.checkpoints.latest() if model == "latest" else Path(model).expanduser()
    names = {str(model).lower(), str(path and path.resolve()).lower()}
    for run in runs:
        if names & {run.model.lower(), run.location.lower(), run.run_id}:
            return run
    mined = ", ".join(dict.fromkeys(run.model for run in runs))
    raise GproError(f"{model} has not been mined here. Give --model one of {mined}, or mine it first.")
