"""Which questions need working, and which only need looking.

One row's label or luck is too noisy to go by, and targets that differ between like questions cost accuracy. So the
evidence is pooled over questions that are worded alike.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from ...attribution.probes.working import is_bare
from ...core.records import Kind, Question, Reply
from .working import can_be_guessed, is_right

# Leaving out working that a question needs costs far more than adding working that it does not.
REASONING_SHARE_FOR_WORKING = 0.25
# With less evidence, wording cannot be told from chance, and all questions are treated alike.
_EVIDENCE_FOR_WORDING = 40
_LEAST_EVIDENCE = 10
_ABOVE_CHANCE = 0.1
# Working leads nowhere if, on like questions, it is cut off this often and right this seldom.
_MOSTLY_CUT_OFF, _HARDLY_SOLVED = 0.5, 0.15
# Words, and single Chinese or Japanese characters. Numbers say nothing of what is asked.
_WORD = r"[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+"

Evidence = Sequence[tuple[Question, bool]]


class Mined(NamedTuple):
    """The student's greedy response to a question."""

    question: Question
    response: str
    right: bool
    cut_off: bool = False


def share_among_like(evidence: Evidence, questions: Sequence[Question]) -> list[float] | None:
    """For each question, the share of like-worded ones whose evidence is true. None if there is too little."""
    if len(evidence) < _LEAST_EVIDENCE:
        return None
    outcomes = [outcome for _, outcome in evidence]
    if len(evidence) < _EVIDENCE_FOR_WORDING or len(set(outcomes)) == 1:
        return [sum(outcomes) / len(outcomes)] * len(questions)
    from sklearn.feature_extraction.text import CountVectorizer  # It takes a second to import.
    from sklearn.linear_model import LogisticRegression

    # Each text gets one word in common, so that the vocabulary is never empty.
    known, asked = ([f"question {each.text}" for each in some] for some in ([q for q, _ in evidence], questions))
    words = CountVectorizer(token_pattern=_WORD, ngram_range=(1, 2), min_df=5, binary=True, max_features=20_000)
    model = LogisticRegression(C=0.3, max_iter=1000).fit(words.fit_transform(known), outcomes)
    return list(model.predict_proba(words.transform(asked))[:, 1].round(6).tolist())


def fails_by_reasoning(labelled: Sequence[tuple[Question, Kind]], questions: Sequence[Question]) -> list[bool]:
    """Whether like questions often fail by reasoning. A failure without a cause counts as one that did.

    Probes may decide only the mere look-ups, and those say nothing of what the other questions need.
    """
    evidence = [(q, kind is not Kind.PERCEPTION) for q, kind in labelled if kind is not Kind.SOLVED]
    shares = share_among_like(evidence, questions)
    return [True] * len(questions) if shares is None else [share >= REASONING_SHARE_FOR_WORKING for share in shares]


def working_helps(
    mined: Sequence[Mined], ask_briefly: Callable[[Sequence[Question]], dict[str, Reply]], questions: Sequence[Question]
) -> list[bool]:
    """Whether the student's own working helps it on like questions.

    `mined` is a fair sample. The questions that it worked through are asked again for the answer alone. Only those
    that it solves one way count.
    """
    worked = [each.question for each in mined if not is_bare(each.response)]
    if 2 * len(worked) < len(mined):  # It hardly writes working, so it has none to lose.
        return [False] * len(questions)
    brief, evidence = ask_briefly(worked), []
    for question, response, right, _ in mined:
        reply = brief.get(question.input_id)
        right_alone = (
            reply is not None and not reply.truncated and is_bare(reply.text) and is_right(reply.text, question)
        )
        if right != right_alone:
            evidence.append((question, right and not is_bare(response)))
    shares = (share_among_like(evidence, questions) if brief else None) or [1] * len(questions)
    return [share >= 0.5 and not futile for share, futile in zip(shares, _is_futile(mined, questions), strict=True)]


def _is_futile(mined: Sequence[Mined], questions: Sequence[Question]) -> list[bool]:
    """Whether working ends in a guess on like questions, or does not end at all."""
    guesses, open_ended = _only_guesses(mined), [each for each in mined if not can_be_guessed(each.question)]
    cut_off = share_among_like([(each.question, each.cut_off) for each in open_ended], questions)
    solved = share_among_like([(each.question, each.right) for each in open_ended], questions)
    # A student that solves nothing within the cap needs a higher one, and should not learn to give up.
    if not cut_off or not solved or fmean(each.right for each in open_ended) < _HARDLY_SOLVED:
        return [guesses and can_be_guessed(question) for question in questions]
    return [
        guesses if can_be_guessed(question) else cut >= _MOSTLY_CUT_OFF and right < _HARDLY_SOLVED
        for question, cut, right in zip(questions, cut_off, solved, strict=True)
    ]


def _only_guesses(mined: Sequence[Mined]) -> bool:
    """Whether the student does hardly better than chance where it can guess."""
    gains = [each.right - 1 / (len(each.question.choices) or 2) for each in mined if can_be_guessed(each.question)]
    return len(gains) >= _LEAST_EVIDENCE and fmean(gains) < _ABOVE_CHANCE
