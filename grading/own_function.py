"""Grade with a function that the user wrote."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from .grader import grade
from .result import Grade, Outcome

_OPTIONAL = frozenset({"question", "choices", "extracted"})


class FunctionFailed(Exception):
    """The user's code raised an error, or broke the rules for a grading function."""


class OwnFunction:
    """Called as `function(response, answer)`, and with each optional argument that it names, which are `wants`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self._function = function
        self.wants = _OPTIONAL if takes_all else _OPTIONAL.intersection(list(signature.parameters)[2:])
        try:
            signature.bind("", "", **dict.fromkeys(self.wants))
        except TypeError as error:
            raise TypeError(
                "it must take `response` and `answer`, and may also take `question`, `choices` and `extracted`"
            ) from error

    def grade(
        self, response: str, answers: Sequence[str], *, choices: Sequence[str], question: str, truncated: bool = False
    ) -> Grade:
        # The built-in grader finds the answer, and tells whether the token cap came before it.
        found = grade(response, answers, choices=choices, question=question, truncated=truncated)
        optional = {"question": question, "choices": list(choices), "extracted": found.extracted or ""}
        if any(self._accepts(response, answer, {name: optional[name] for name in self.wants}) for answer in answers):
            return Grade(Outcome.CORRECT, found.extracted)
        return found if found.outcome is Outcome.NO_ANSWER else Grade(Outcome.WRONG, found.extracted)

    def _accepts(self, response: str, answer: str, optional: dict[str, Any]) -> bool:
        try:
            verdict = self._function(response, answer, **optional)
            if verdict not in (True, False):  # Such as None, from a branch that has no return.
                raise TypeError(f"it must return True or False, not {verdict!r:.60}")
        except (Exception, SystemExit) as error:
            raise _failure(error) from error
        return bool(verdict)


@cache
def load_function(source: str, name: str, file: str) -> OwnFunction:
    """Runs `source`. `file` is only what tracebacks and `__file__` call it."""
    module = ModuleType(f"gpro_own_grader_{abs(hash((source, file)))}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # Dataclasses look their module up there.
    try:
        exec(compile(source, file, "exec"), vars(module))
        if not callable(function := vars(module).get(name)):
            raise NameError(f"the file has no function called {name}")
        return OwnFunction(function)
    except (Exception, SystemExit) as error:
        raise _failure(error) from error


def _failure(error: BaseException) -> FunctionFailed:
    return FunctionFailed(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
