"""`evaluate`: a model's accuracy, length and routes, beside those of its base."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..core.errors import GproError, UsageError
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike, Paths, as_strings
from ..core.records import Reply, Route
from ..core.settings import AskSettings
from ..data.curriculum_folder import read_examples, read_manifest
from ..data.graders import checked_grader
from ..data.seen_rows import SEEN_FILE, SeenRows
from ..inference.engine import Engine, EngineOptions, choose_engine, engine_for
from ..inference.keeping import keeping_engines
from ..inference.runner import replies_to, temperature_note
from ..models.catalog import LATEST_CHECKPOINT, ModelSpec, resolve_model
from ..models.loader import ModelLoader
from ..store.database import Store
from ..store.runs import ON_VLLM, Purpose, Run, mined_run, now
from ..store.selection import RowSelection
from ..store.spool import Row
from .benchmarks import BENCHMARKS, benchmark_eval_set, benchmark_to_evaluate
from .eval_sets import EvalSet, own_eval_set, workspace_eval_set
from .judging import Judge, case_key, judge_answers
from .rules import verdicts
from .scores import Evaluation, Role, read_evaluation

HELD_OUT, VALIDATION = "Held-out rows", "Validation rows"


@keeping_engines()
def evaluate(
    model: PathLike | None = None,
    *,
    benchmarks: Paths = (),
    data: Paths = (),
    columns: Mapping[str, str] | None = None,
    image_root: PathLike | None = None,
    grader: str | None = None,
    limit: int | None = None,
    within: RowSelection | None = None,
    against: PathLike | None = None,
    random_routes: bool = False,
    slow_paths: bool | None = None,
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    max_pixels: int | None = None,
    engine: str | None = None,
    servers: Sequence[str] = (),
    concurrency: int | None = None,
    ray: str | None = None,
    judge: str | None = None,
    judge_servers: Paths = (),
    yes: bool = False,
    workspace: PathLike | None = None,
    loader: ModelLoader | None = None,
) -> list[Evaluation]:
    """Greedy answers to `benchmarks` and `data`, or else to the workspace's held-out rows. A rerun resumes.

    A checkpoint is compared with its base, or with the model `against`; "none" compares with nothing. Given only a
    `judge`, this scores the stored answers that need one. `image_root` and `grader` are for `data`, and
    `within` is for the held-out rows.
    """
    if limit is not None and limit < 1:
        raise UsageError("--limit must be at least 1.")
    if judge_servers and not judge:
        raise UsageError("With --judge-server, name its model with --judge.")
    if (image_root is not None or grader is not None) and not data:
        raise UsageError("--image-root and --grader are for --data. For the workspace's rows, give them to `ingest`.")
    grader = None if grader is None else checked_grader(grader)
    layout, named = Layout.at(workspace), as_strings(benchmarks)
    named = list(dict.fromkeys(each for text in named for each in (BENCHMARKS if text == "all" else [text])))
    for text in named:
        benchmark_to_evaluate(text)

    if judge and not (model or named or data):
        store = Store(layout)
        needing = "FROM evaluations SEMI JOIN (FROM marks WHERE case_key IS NOT NULL) USING (evaluation_id)"
        if not (ids := [row["evaluation_id"] for row in store.rows(f"{needing} ORDER BY evaluated_at")]):
            raise GproError("No stored answers need a judge. Run `gpro-data evaluate --benchmark mmvet` first.")
    else:
        options = EngineOptions(servers, concurrency, ray, loader, engine)
        if model is None and layout.checkpoints.latest():
            model = LATEST_CHECKPOINT
        elif model is None:
            mined = mined_run(Store(layout))
            model, options = mined.location, options.following(mined)
        other = None if against is None or os.fspath(against) == "none" else resolve_model(against, layout)
        chosen = choose_engine(model, layout, options, beside=other)
        if random_routes and (chosen.spec.base is None or ray):
            raise UsageError("--random-routes needs a GPR checkpoint, run without --ray.")
        chosen = replace(chosen, spec=chosen.spec.with_slow_paths(True if random_routes else slow_paths))
        ask = chosen.spec.asked(prompt, max_new_tokens, max_pixels)
        _check_comparable(chosen.spec, other, ask)
        baseline = None
        if against is None and chosen.spec.base:  # As the user would run it, even if training had to pack it.
            other = chosen.spec.base.in_four_bits(False).fitted_to_gpu()
        if other:
            baseline = engine_for(other, layout, options, beside=chosen.spec)
        eval_sets = [benchmark_eval_set(text, limit) for text in named]
        eval_sets += [
            own_eval_set(text, columns or {}, limit, layout, image_root=image_root, grader=grader)
            for text in as_strings(data)
        ]
        store = Store(layout, create=bool(eval_sets))
        evaluator = _Evaluator(store, chosen, baseline, ask, random_routes)
        ids = [evaluator.evaluate(eval_set) for eval_set in eval_sets or [_default_eval_set(store, limit, within)]]
    if judge:
        judge_answers(store, ids, Judge(judge, as_strings(judge_servers), yes))
    return [result for evaluation_id in ids for result in read_evaluation(store, evaluation_id)]


def _check_comparable(spec: ModelSpec, baseline: ModelSpec | None, ask: AskSettings) -> None:
    if baseline is None:
        return
    same_pixels = ask.image_fit.admits(baseline.ask.image_fit)
    if not same_pixels or (baseline.base is not None and baseline.ask not in (ask, spec.ask)):
        raise UsageError(
            f"{baseline.name} expects another prompt, pixel budget or token cap, so a paired difference would mislead. "
            "Evaluate it by itself."
        )


def _default_eval_set(store: Store, limit: int | None, within: RowSelection | None) -> EvalSet:
    if (eval_set := workspace_eval_set(store, HELD_OUT, within.sample_ids(store) if within else None, limit)).items:
        return eval_set
    if (folder := store.layout.curricula.latest()) and folder.is_dir():
        examples = read_examples(folder, read_manifest(folder).files.get("validation", []))
        ids = [example.question.sample_id for example in examples]
        if ids and (eval_set := workspace_eval_set(store, VALIDATION, ids, limit)).items:
            note = "No rows are held out, so these are the validation rows. They chose the weights, so scores are high."
            return replace(eval_set, notes=[note])
    raise GproError("No rows are held out. Give --benchmark or --data, or run `gpro-data ingest --holdout 0.1`.")


@dataclass(frozen=True)
class _Evaluator:
    """The models to compare, all asked in one way."""

    store: Store
    engine: Engine
    baseline: Engine | None
    ask: AskSettings
    random_routes: bool

    def evaluate(self, eval_set: EvalSet) -> str:
        """Ask what has not been asked, mark every answer, and return the evaluation's id."""
        if eval_set.is_benchmark:
            digests = {picture.digest for item in eval_set.items for picture in item.question.pictures}
            self.store.write(benchmark_images=[{"digest": digest} for digest in digests])
        answers = {Role.MODEL: self._answers(self.engine, eval_set)}
        if self.random_routes:
            engine = replace(self.engine, route_shares=_layer_shares(answers[Role.MODEL][1]))
            answers[Role.RANDOM_ROUTES] = self._answers(engine, eval_set)
        if self.baseline is not None:
            answers[Role.BASE] = self._answers(self.baseline, eval_set)

        checkpoints = [each.spec for each in (self.engine, self.baseline) if each and each.spec.base]
        trained_on = [SeenRows.of_checkpoint(Path(spec.location)) for spec in checkpoints]
        seen = [any(rows.covers(item.question, item.phashes) for rows in trained_on) for item in eval_set.items]
        notes = eval_set.notes + [
            f"{Path(spec.name).name} has no {SEEN_FILE}, so some of these rows may have been trained on."
            for spec in checkpoints
            if not Path(spec.location, SEEN_FILE).is_file()
        ]
        if note := temperature_note(self.store, answers[Role.MODEL][0]):
            notes.append(note)
        run_ids = {role: run.run_id for role, (run, _) in answers.items()}
        graders = sorted({item.question.grader.key for item in eval_set.items})
        if own := list(filter(None, graders)):
            notes.append(f"Graded by {' and '.join(key or 'the built-in grader' for key in graders)}.")
        sample_ids = [item.question.sample_id for item in eval_set.items]
        evaluation_id = content_key(run_ids, eval_set.name, sample_ids, *own)[:12]
        marks = [
            {"evaluation_id": evaluation_id, "role": role, "run_id": run.run_id, "seen": seen[place]}
            | _mark(eval_set, place, reply)
            for role, (run, replies) in answers.items()
            for place, reply in enumerate(replies)
        ]
        about = {"run_id": run_ids[Role.MODEL], "benchmark": eval_set.name, "notes": notes, "evaluated_at": now()}
        self.store.write(marks=marks, evaluations=[{"evaluation_id": evaluation_id, **about}])
        return evaluation_id

    def _answers(self, engine: Engine, eval_set: EvalSet) -> tuple[Run, list[Reply | None]]:
        spec, shares = engine.spec, engine.route_shares
        # vLLM's times and rounding are its own, so its answers must not stand in for a checkpoint's base later.
        identity = spec.identity + ON_VLLM if engine.is_vllm else spec.identity
        run = Run(
            purpose=Purpose.EVALUATE,
            model=spec.name,
            location=spec.location,
            identity=identity if shares is None else content_key(identity, "random routes", shares),
            ask=self.ask,
            servers=engine.servers,
        )
        # By group, so that questions about one image meet in a batch.
        questions = [item.question for item in sorted(eval_set.items, key=lambda item: item.group)]
        run = engine.recognised(self.store, run, questions)
        label = f"{eval_set.name}: {Path(spec.name).name}{'' if shares is None else ' with random routes'}"
        if not (replies := replies_to(self.store, run, engine.asking(self.ask).start, questions, label)):
            (error, *_) = self.store.rows("SELECT reason, detail FROM ask_errors WHERE run_id = ?", [run.run_id])
            raise GproError(f"No question of {eval_set.name} could be asked ({error['reason']}: {error['detail']}).")
        return run, [replies.get(item.question.input_id) for item in eval_set.items]


def _mark(eval_set: EvalSet, position: int, reply: Reply | None) -> Row:
    item, question = eval_set.items[position], eval_set.items[position].question
    return {
        "position": position,
        "item": item.id,
        "sample_id": question.sample_id,
        "input_id": question.input_id,
        "question": question.text,
        "answer": question.answers[0],
        "category": item.category,
        "group_id": item.group,
        "variants": item.variants,
        "score": None,
        "grader_score": None,
        **(verdicts(eval_set.rule, reply, item.key, question.text, question.grader) if reply and eval_set.rule else {}),
        "case_key": case_key(question.text, question.answers[0], reply.text) if reply and not eval_set.rule else None,
    }


def _layer_shares(replies: Sequence[Reply | None]) -> tuple[tuple[float, ...], ...]:
    """How often each GPR layer took each route, in the model's own answers to these questions."""
    tokens = [token for reply in replies if reply for token in reply.routes or ()]
    routes = np.frombuffer("".join(tokens).encode(), np.uint8).reshape(len(tokens), -1) - ord("0")
    return tuple(tuple(round(float((layer == route).mean()), 4) for route in Route) for layer in routes.T)
