"""The right responses that each row offers the warm start. The cause of like questions' failures chooses them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from ...attribution.probes.by_facts import checkable
from ...attribution.probes.working import has_false_equation, is_bare
from ...core.errors import GproError
from ...core.interrupts import Interrupted
from ...core.records import Fact, Kind, Question, Reply
from ...core.settings import AskSettings
from ...data.curriculum_folder import HeldResponse, TargetStyle
from ...inference.engine import may_charge, student_starter
from ...inference.runner import replies_to
from ...models.loader import ModelLoader
from ...prompts.templates import builtin_template, render
from ...store.database import Store
from ...store.runs import Purpose, Run
from . import working
from .needs import Mined, fails_by_reasoning, working_helps, writes_no_working

log = logging.getLogger(__name__)

_BRIEF_TOKENS = 24
# If this share of the rows that need working have a solution, the model learns to work from those. Bare answers for
# the rest would teach it not to.
_SOLUTIONS_TO_LEARN_FROM = 0.1


class Origin(StrEnum):
    TEACHER = "teacher"
    DATA = "data"
    STUDENT = "student"
    MENDED = "mended student"
    HINTED = "hinted student"
    READING = "reading"
    ANSWER = "answer"


class Target(NamedTuple):
    text: str
    origin: str


class LookUp(NamedTuple):
    question: str
    answer: str
    target: str


@dataclass(frozen=True)
class Material:
    """What is known about one row that a target could be made from."""

    question: Question
    kind: Kind
    right_responses: Sequence[str] = ()
    teacher_solution: str | None = None
    data_solution: str | None = None
    facts: Sequence[Fact] = ()
    wrong_responses: Sequence[str] = ()
    greedy: Reply | None = None


# Greedy replies by input id, given the questions, how to ask them and a label for the progress bar.
Ask = Callable[[Sequence[Question], AskSettings, str], dict[str, Reply]]


class Student:
    """The mined model, for experiments. Its replies are stored, so building again asks nothing."""

    def __init__(self, store: Store, run: Run, loader: ModelLoader | None) -> None:
        self._store, self._run = store, run
        self._start = cache(student_starter(store, run, (), loader))
        self._in_reach = not may_charge(run)  # Nobody has agreed to pay here.
        self.was_missed = False

    def ask(self, questions: Sequence[Question], settings: AskSettings, label: str) -> dict[str, Reply]:
        if self._in_reach and questions:
            run = self._run.model_copy(update={"purpose": Purpose.PROBE, "ask": settings})
            try:
                return replies_to(self._store, run, self._start, questions, label)
            except Interrupted:
                raise
            except GproError as error:  # A curriculum is often built on a machine that cannot run the student.
                log.info("The student cannot be asked here. %s", error)
                self._in_reach = False
        self.was_missed |= bool(questions)
        return {}


def choose_targets(
    rows: Sequence[Material],
    style: TargetStyle,
    mined: Sequence[Mined],
    settings: AskSettings,
    ask: Ask,
) -> list[list[Target]]:
    """Each row's targets, the most preferred first. Training takes the first that fits its token cap.

    `mined` is a fair sample of the pool.
    """
    prompt = settings.prompt
    if style == "answers":
        return [_answer(row, prompt) or _worked(row, prompt, own=True) for row in rows]
    if style == "auto":
        return _by_need(rows, mined, settings, ask)
    is_terse = writes_no_working(mined)
    whole = [_worked(row, prompt, own=True) + _answer(row, prompt) * is_terse for row in rows]
    return whole if style == "whole" else [_condensed(t, row, prompt) for t, row in zip(whole, rows, strict=True)]


def _by_need(rows: Sequence[Material], mined: Sequence[Mined], settings: AskSettings, ask: Ask) -> list[list[Target]]:
    prompt, questions = settings.prompt, [row.question for row in rows]
    brief = AskSettings(prompt=builtin_template("brief"), max_new_tokens=_BRIEF_TOKENS, image_fit=settings.image_fit)
    helps = working_helps(mined, lambda some: ask(some, brief, "Asking without working"), questions)
    reasons = fails_by_reasoning([(row.question, row.kind) for row in rows], questions)
    worked = [
        _worked(row, prompt, own=own) or (_mended(row, prompt) if own else [])
        for row, own in zip(rows, helps, strict=True)
    ]

    lacking = [row.question for row, own, found in zip(rows, helps, worked, strict=True) if own and not found]
    hinted = _hinted([question for question in lacking if not working.can_be_guessed(question)], settings, ask)
    with_solution = [bool(found) for found, own, needs in zip(worked, helps, reasons, strict=True) if needs and not own]
    learns_to_work = sum(with_solution) > _SOLUTIONS_TO_LEARN_FROM * len(with_solution)

    targets, is_terse = [], writes_no_working(mined)
    for row, found, own, needs in zip(rows, worked, helps, reasons, strict=True):
        if own:
            targets.append(_trimmed(found or hinted.get(row.question, []), row, prompt))
        elif needs:
            # A student whose own words do not pay here needs the steps alone. A terse one has yet to learn to work.
            found = found if is_terse else _condensed(_trimmed(found, row, prompt), row, prompt)
            targets.append(found or ([] if learns_to_work else _answer(row, prompt)))
        else:
            readings = (working.short_reading(each.text, row.question, prompt) for each in found)
            targets.append([Target(text, Origin.READING) for text in readings if text][:1] + _answer(row, prompt))
    return targets


def _worked(row: Material, prompt: str, *, own: bool) -> list[Target]:
    """Responses with working. Where the student failed or could guess, it may be right by luck: solutions lead."""
    question, found = row.question, []
    for text, origin in ((row.teacher_solution, Origin.TEACHER), (row.data_solution, Origin.DATA)):
        if text and not is_bare(text) and working.is_right(text, question):
            is_usable = origin is Origin.DATA or not has_false_equation(text)
            found += [Target(working.in_asked_form(text, question, prompt), origin)] * is_usable
    if own and (row.kind is Kind.SOLVED or not working.can_be_guessed(question)):
        by_length = sorted(row.right_responses, key=lambda response: (len(response), response))
        if shortest := next((response for response in by_length if working.is_sound(response, question)), None):
            is_reliable = row.kind is Kind.SOLVED and not working.can_be_guessed(question)
            found.insert(0 if is_reliable else len(found), Target(shortest, Origin.STUDENT))
    return found


def _mended(row: Material, prompt: str) -> list[Target]:
    if working.can_be_guessed(row.question):
        return []
    texts = filter(None, (working.mended(response, row.question, prompt) for response in row.wrong_responses))
    return [Target(text, Origin.MENDED) for text in sorted(texts, key=lambda text: (len(text), text))[:1]]


def _hinted(questions: Sequence[Question], settings: AskSettings, ask: Ask) -> dict[Question, list[Target]]:
    """The student's working when it is told the gold."""
    template = builtin_template("hinted")
    told = {q: replace(q, text=render(template, question=q.text, answer=q.answers[0])) for q in questions}
    replies = ask(list(told.values()), settings, "Asking with the gold as a hint")
    return {
        question: [Target(reply.text, Origin.HINTED)]
        for question, asked in told.items()
        if (reply := replies.get(asked.input_id))
        and not reply.truncated
        and working.is_right(reply.text, question)
        and working.is_sound(reply.text, question)
        and not working.leans_on_the_hint(reply.text, question)
    }


def _answer(row: Material, prompt: str) -> list[Target]:
    text = working.answer_alone(row.question, prompt)
    return [Target(text, Origin.ANSWER)] if working.is_right(text, row.question) else []


def _trimmed(targets: Sequence[Target], row: Material, prompt: str) -> list[Target]:
    return [each._replace(text=working.without_restatement(each.text, row.question, prompt)) for each in targets]


def _condensed(targets: Sequence[Target], row: Material, prompt: str) -> list[Target]:
    """A target stays whole wherever condensing gains nothing, or loses its way to the answer."""
    kept: dict[str, Target] = {}
    for whole in targets:
        short = working.condense(whole.text, row.question, prompt)
        text = short if len(short) < len(whole.text) and working.is_right(short, row.question) else whole.text
        kept.setdefault(text, whole._replace(text=text))
    return list(kept.values())


def held_responses(
    rows: Sequence[Material], targets: Sequence[Sequence[Target]], prompt: str
) -> list[HeldResponse | None]:
    """For each row that has nothing new to teach, the student's own working, and where that could stop.

    Learning its own words by heart can cost a student accuracy, and its failures show where to stop just as well. But
    where there are solutions to learn from, holding it to its old ways would only resist them.
    """
    solutions = sum(any(target.origin in (Origin.TEACHER, Origin.DATA) for target in each) for each in targets)
    if solutions > _SOLUTIONS_TO_LEARN_FROM * len(rows):
        return [None] * len(rows)

    def held(row: Material, own: Sequence[Target]) -> HeldResponse | None:
        is_new = bool(own) and (row.kind is not Kind.SOLVED or own[0].origin != Origin.STUDENT)
        if is_new or row.greedy is None or is_bare(text := row.greedy.text):
            return None
        return HeldResponse(
            text, None if row.greedy.truncated else working.up_to_own_answer(text, row.question, prompt)
        )

    return [held(row, own) for row, own in zip(rows, targets, strict=True)]


def look_ups(rows: Sequence[Material], prompt: str) -> list[list[LookUp]]:
    """The facts of each perception failure as questions of their own, unless a row already asks them."""
    asked, found = {row.question.input_id for row in rows}, list[list[LookUp]]()
    for row in rows:
        found.append([])
        for fact in checkable(row.facts) if row.kind is Kind.PERCEPTION else ():
            question = Question(fact.question, (fact.answer,), (), row.question.pictures)
            if question.input_id not in asked:
                asked.add(question.input_id)
                found[-1].append(LookUp(*fact, working.answer_alone(question, prompt)))
    return found
