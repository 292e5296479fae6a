"""Tell golds that a rule can check from those that need a reader."""

from collections.abc import Sequence

MAX_GOLD_WORDS = 10


def why_uncheckable(answer: str, *, choices: Sequence[str] | None = None) -> str | None:
    """A short reason why no rule can check this gold, or None if one can."""
    gold = answer.strip()
    if not gold:
        return "the gold answer is empty"
    if choices:
        return None
    if gold.lower().rstrip(".") == "unanswerable":
        return "the gold says that the question has no answer"
    if sum(word.isalpha() for word in gold.split()) > MAX_GOLD_WORDS:
        return "the gold is a sentence, not a short answer"
    return None
