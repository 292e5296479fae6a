"""Which questions need working, and which only need looking.

One row's label or luck is too noisy to go by, and targets that differ between like questions cost accuracy. So the
evidence is pooled over questions that are worded alike.
"""

from collections.abc import Callable, Sequence
from statistics import fmean

from ...attribution.probes.working import is_bare
from ...core.records import Kind, Question, Reply
from .working import can_be_guessed, is_right

# Leaving out working that a question needs costs far more than adding working that it does not.
REASONING_SHARE_FOR_WORKING = 0.25
# With less evidence, wording cannot be told from chance, and all questions are treated alike.
_EVIDENCE_FOR_WORDING = 40
_LEAST_EVIDENCE = 10
_ABOVE_CHANCE = 0.1
# Words, and single Chinese or Japanese characters. Numbers say nothing of what is asked.
_WORD = r"[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+"

Evidence = Sequence[tuple[Question, bool]]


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
    mined: Sequence[tuple[Question, str, bool]],
    ask_briefly: Callable[[Sequence[Question]], dict[str, Reply]],
    questions: Sequence[Question],
) -> list[bool]:
    """Whether the student's own working helps it on like questions.

    `mined` is a fair sample of questions, each with the student's response and whether that was right. Those that
    it worked through are asked again for the answer alone. Only questions that it solves one way count.
    """
    worked = [question for question, response, _ in mined if not is_bare(response)]
    if 2 * len(worked) < len(mined):  # It hardly writes working, so it has none to lose.
        return [False] * len(questions)
    brief, evidence = ask_briefly(worked), []
    for question, response, right in mined:
        reply = brief.get(question.input_id)
        right_alone = (
            reply is not None and not reply.truncated and is_bare(reply.text) and is_right(reply.text, question)
        )
        if right != right_alone:
            evidence.append((question, right and not is_bare(response)))
    shares = share_among_like(evidence, questions) if brief else None
    return [True] * len(questions) if shares is None else [share >= 0.5 for share in shares]


def only_guesses(mined: Sequence[tuple[Question, str, bool]]) -> bool:
    """Whether the student does hardly better than chance where it can guess."""
    gains = [right - 1 / (len(question.choices) or 2) for question, _, right in mined if can_be_guessed(question)]
    return len(gains) >= _LEAST_EVIDENCE and fmean(gains) < _ABOVE_CHANCE
