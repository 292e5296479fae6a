"""Which questions need working, and which only need looking.

One row's label or luck is too noisy to go by, and targets that differ between like questions cost accuracy. So the
evidence is pooled over questions that are worded alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...attribution.probes.working import is_bare
from ...core.records import Kind, Question, Reply
from .working import can_be_guessed, is_right

# Leaving out working that a question needs costs far more than adding working that it does not.
REASONING_SHARE_FOR_WORKING = 0.25
# With less evidence, wording cannot be told from chance, and all questions are treated alike.
_EVIDENCE_FOR_WORDING = 40
_LEAST_EVIDENCE = 10
# The accuracy that working of average length must gain to be kept. The first price is taken at which bare answers lose
# next to nothing in all. They are measured before training, which improves them.
_PRICES_OF_WORKING, _TOLERATED_LOSS = (0.1, 0.05), 0.02
_QUESTIONS_AT_ONCE = 2000
# Words, and single Chinese or Japanese characters. Numbers say nothing of what is asked.
_WORD = r"[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+"


class Mined(NamedTuple):
    """The student's greedy response to a question."""

    question: Question
    response: str
    right: bool
    cut_off: bool = False


def _wordings(known: Sequence[Question], asked: Sequence[Question]) -> tuple[Any, Any]:
    """Which of the known questions' common words, and pairs of words, each question has."""
    from sklearn.feature_extraction.text import CountVectorizer

    # Each text gets one word in common, so that the vocabulary is never empty.
    first, second = ([f"question {each.text}" for each in some] for some in (known, asked))
    words = CountVectorizer(token_pattern=_WORD, ngram_range=(1, 2), min_df=5, binary=True, max_features=20_000)
    return words.fit_transform(first), words.transform(second)


def fails_by_reasoning(labelled: Sequence[tuple[Question, Kind]], questions: Sequence[Question]) -> list[bool]:
    """Whether like questions often fail by reasoning. A failure without a cause counts as one that did.

    Probes may decide only the mere look-ups, and those say nothing of what the other questions need.
    """
    failed = [question for question, kind in labelled if kind is not Kind.SOLVED]
    outcomes = [kind is not Kind.PERCEPTION for _, kind in labelled if kind is not Kind.SOLVED]
    if len(failed) < _LEAST_EVIDENCE:
        return [True] * len(questions)
    if len(failed) < _EVIDENCE_FOR_WORDING or len(set(outcomes)) == 1:
        return [sum(outcomes) / len(outcomes) >= REASONING_SHARE_FOR_WORKING] * len(questions)
    from sklearn.linear_model import LogisticRegression  # It takes a second to import.

    known, asked = _wordings(failed, questions)
    shares = LogisticRegression(C=0.3, max_iter=1000).fit(known, outcomes).predict_proba(asked)[:, 1]
    return list((shares.round(6) >= REASONING_SHARE_FOR_WORKING).tolist())


def writes_no_working(mined: Sequence[Mined]) -> bool:
    """Most of the student's responses are the answer alone."""
    return 2 * sum(is_bare(each.response) for each in mined) > len(mined)


def working_helps(
    mined: Sequence[Mined], ask_briefly: Callable[[Sequence[Question]], dict[str, Reply]], questions: Sequence[Question]
) -> list[bool]:
    """Whether the student's own working gains enough accuracy on like questions to pay for its length.

    `mined` is a fair sample. The questions that it worked through are asked again for the answer alone.
    """
    if writes_no_working(mined):  # Then it has none to lose.
        return [False] * len(questions)
    worked = [each for each in mined if not is_bare(each.response)]
    if not (brief := ask_briefly([each.question for each in worked])) or len(worked) < _LEAST_EVIDENCE:
        return [True] * len(questions)
    gains = np.array([each.right - _right_alone(each.question, brief.get(each.question.input_id)) for each in worked])
    lengths = np.array([len(each.response) for each in worked])
    outcomes = np.column_stack([gains, lengths / lengths.mean()])
    crossed, expected = _among_like([each.question for each in worked], outcomes, questions)

    def pays(estimates: NDArray[np.float64], price: float) -> NDArray[np.bool_]:
        return (estimates[:, 0] - price * estimates[:, 1]).round(6) >= 0

    # A student that is mostly cut off needs a higher cap, and should not learn to give up.
    prices = _PRICES_OF_WORKING if 2 * sum(each.cut_off for each in worked) <= len(worked) else ()
    price = next((price for price in prices if (gains * ~pays(crossed, price)).mean() <= _TOLERATED_LOSS), 0)
    return list(pays(expected, price).tolist())


def _right_alone(question: Question, reply: Reply | None) -> float:
    """A student that would not leave out its working could at least have guessed."""
    if reply is not None and not reply.truncated and is_bare(reply.text):
        return is_right(reply.text, question)
    return 1 / (len(question.choices) or 2) if can_be_guessed(question) else 0


def _among_like(
    known: Sequence[Question], outcomes: NDArray[np.float64], asked: Sequence[Question]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The outcomes to expect: of each known question from the others, and of the asked ones.

    Each is a mean over the known questions, weighted by the square of the cosine between the wordings. A regression on
    the words would also fit the luck of single rows, and give like questions unlike targets.
    """
    mean = outcomes.mean(0)
    if len(known) < _EVIDENCE_FOR_WORDING:
        return np.tile(mean, (len(known), 1)), np.tile(mean, (len(asked), 1))
    from sklearn.feature_extraction.text import TfidfTransformer

    words, asked_words = _wordings(known, asked)
    words = (rarity := TfidfTransformer()).fit_transform(words)

    def expected(cosines: Any) -> NDArray[np.float64]:
        weights = cosines.power(2)  # The mean of all counts as one more question, for those that resemble none.
        return np.asarray((weights @ outcomes + mean) / (weights.sum(1) + 1))

    (others := words @ words.T).setdiag(0)
    parts = (asked_words[start : start + _QUESTIONS_AT_ONCE] for start in range(0, len(asked), _QUESTIONS_AT_ONCE))
    return expected(others), np.concatenate([expected(rarity.transform(part) @ words.T) for part in parts])
