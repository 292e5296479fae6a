"""Asking a question again with the image's content as text, for a description that holds no table.

That shows a cause only if the student can work from text. One that cannot fails again whatever it can see, and is
sometimes right by luck. So it first has to show that it can.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...core.records import Cause, Question, Reply
from ...data.graders import grade_response
from ...grading import Outcome
from ...prompts.templates import builtin_template, render
from ...store.database import Store
from ...store.runs import Run
from ...store.sources import QuestionMaker
from ..failures import Failure, Label
from .experiment import Experiment, StartBackend, ask_student
from .wording import only_looks

_FEWEST_SOLVED, _MOST_CONTROLS = 10, 40
# A student that cannot use text still solved a fifth of its failures with it, by luck.
_LEAST_KEPT, _LEAST_FIXED = 0.9, 0.5

_CONTROLS = """
SELECT samples.* FROM samples SEMI JOIN (FROM results WHERE run_id = ? AND result = ?) USING (sample_id)
WHERE description IS NOT NULL AND len(images) > 0 ORDER BY place, sample_id LIMIT 1000
"""


def doubt_about_text(store: Store, run: Run, start: StartBackend) -> str | None:
    """Why not to trust the student with descriptions, or None.

    Descriptions must be able to stand in for the images of rows that it solved. If it solved too few to tell, they
    must fix most of its failures. Rows that only ask to read are left out: copying from text is not working from it.
    """
    make_question = QuestionMaker(store)

    def controls(result: str) -> dict[Question, Question]:
        rows = [row for row in store.rows(_CONTROLS, [run.run_id, result]) if not only_looks(row["question"])]
        return {(q := make_question(row)): _described(q, row["description"]) for row in rows[:_MOST_CONTROLS]}

    def solved(asked: dict[Question, Question]) -> int:
        replies = ask_student(store, run, start, asked.values(), as_mined=True)
        answered = {q: replies[each.input_id] for q, each in asked.items() if each.input_id in replies}
        return sum(_outcome(question, reply) is Outcome.CORRECT for question, reply in answered.items())

    if len(asked := controls("solved")) >= _FEWEST_SOLVED:
        right = solved({question: replace(each, pictures=()) for question, each in asked.items()})
        is_able, finding = right >= _LEAST_KEPT * len(asked), "rows that it solved, it solves {} from theirs alone"
    else:
        right = solved(
            asked := {question: each for question, each in controls("failed").items() if not question.choices}
        )
        is_able, finding = right >= max(_LEAST_FIXED * len(asked), 1), "failures, it solves {} with theirs"
    return None if is_able else f"It is not shown to work from a description: of {len(asked)} {finding.format(right)}."


def by_description(failure: Failure) -> Experiment:
    # The image stays, so that the added text is the only thing that differs from the failed attempt.
    asked = _described(failure.question, failure.description or "")
    return Experiment(partial(_conclude, failure.question), [asked], as_mined=True)


def _described(question: Question, description: str) -> Question:
    return replace(
        question, text=render(builtin_template("described"), description=description, question=question.text)
    )


def _outcome(question: Question, reply: Reply) -> Outcome:
    """Against the question as it was mined.

    The grader passes over what repeats a question, and the answer may well repeat the description.
    """
    return grade_response(question, reply.text, truncated=reply.truncated).outcome


def _conclude(question: Question, replies: Sequence[Reply]) -> Label:
    causes = {Outcome.CORRECT: Cause.PERCEPTION, Outcome.WRONG: Cause.REASONING, Outcome.NO_ANSWER: Cause.UNCLEAR}
    if (outcome := _outcome(question, replies[0])) is Outcome.UNGRADED:
        return Label(problem="a probe could not be graded")
    return Label(causes[outcome], evidence=f"Given the image's content as text, it said: {replies[0].text}")
