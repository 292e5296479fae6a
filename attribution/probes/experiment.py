"""An experiment on the student: what to ask it about one failure, and what its replies then show."""

import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from ...core.records import Cause, Question, Reply
from ...inference.runner import replies_to
from ...inference.tasks import Backend, Deliver, Task
from ...prompts.templates import builtin_template, render
from ...store.database import Store
from ...store.runs import Purpose, Run
from ..failures import Failure, Label
from .working import miscalculation

StartBackend = Callable[[], Backend]

_template = cache(builtin_template)
_QUOTED_CHARACTERS = 300


@dataclass(frozen=True)
class Experiment:
    """`conclude` is given the replies to `questions`. Those are asked for the answer alone, unless `as_mined`."""

    conclude: Callable[[Sequence[Reply]], Label]
    questions: Sequence[Question] = ()
    as_mined: bool = False

    @classmethod
    def settled(cls, label: Label) -> "Experiment":
        return cls(lambda _: label)


class StoredRepliesOnly:
    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        """Asks nothing."""


def ask_student(
    store: Store, mined: Run, start: StartBackend, questions: Iterable[Question], *, as_mined: bool
) -> dict[str, Reply]:
    """Replies by input id. They are stored, so nothing is asked twice."""
    # Sorted so that probes of one image meet in a batch.
    ordered = sorted(set(questions), key=lambda q: ([picture.digest for picture in q.pictures], q.sample_id))
    # The token cap stays, since some models think before even the shortest answer.
    ask = mined.ask if as_mined else mined.ask.model_copy(update={"prompt": _template("brief")})
    run = mined.model_copy(update={"purpose": Purpose.PROBE, "ask": ask})
    return replies_to(store, run, start, ordered, "Probing") if ordered else {}


def run_experiments(store: Store, mined: Run, start: StartBackend, experiments: Sequence[Experiment]) -> list[Label]:
    replies = {
        way: ask_student(
            store,
            mined,
            start,
            (q for each in experiments if each.as_mined == way for q in each.questions),
            as_mined=way,
        )
        for way in (True, False)
    }
    labels = []
    for each in experiments:
        own = [reply for q in each.questions if (reply := replies[each.as_mined].get(q.input_id)) is not None]
        is_whole = len(own) == len(each.questions)
        labels.append(each.conclude(own) if is_whole else Label(problem="a probe could not be asked"))
    return labels


def look_up(question: Question, name: str, subject: str = "") -> Question:
    """It has no gold, as its reply is read for whatever number it gives."""
    return Question(render(_template("look_up"), name=name, subject=subject), (), pictures=question.pictures)


def answer_text(question: Question, answer: str) -> str:
    """An option's text in place of its letter."""
    return dict(zip(string.ascii_uppercase, question.choices, strict=False)).get(answer, answer)


def working_of(failure: Failure) -> str:
    return f"{failure.reasoning or ''}\n{failure.response}".strip()


def read_correctly(failure: Failure, evidence: str) -> Label:
    """The label of a failure that was no misreading. It points to the false equation, if there is one.

    That alone shows no cause: responses that misread hold false equations nearly as often as others.
    """
    if (found := miscalculation(working_of(failure))) is None:
        return Label(Cause.REASONING, evidence=evidence)
    return Label(Cause.REASONING, "calculation", f"{evidence} {found}", found.sentence)


def quoted(reply: Reply) -> str:
    text = " ".join(reply.text.split())
    return f'"{text}"' if len(text) <= _QUOTED_CHARACTERS else f'"…{text[-_QUOTED_CHARACTERS:]}"'
