"""The one way in which every command states the share of perception failures."""

from collections.abc import Mapping

from .records import Cause

# The other labels say that the row is no failure of the model, or that its cause is not known.
DIAGNOSES = (Cause.PERCEPTION, Cause.REASONING)


def diagnosed(causes: Mapping[str, int]) -> int:
    """How many failures a share of perception or of reasoning is taken over."""
    return sum(causes.get(cause, 0) for cause in DIAGNOSES)
