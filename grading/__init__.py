"""Decide whether a model's response gives the gold answer."""

from .checkable import why_uncheckable
from .grader import grade
from .result import Grade, Outcome
from .version import grader_version

__all__ = ["Grade", "Outcome", "grade", "grader_version", "why_uncheckable"]
