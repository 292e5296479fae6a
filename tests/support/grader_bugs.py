"""In use, the grader logs its own bugs and goes on. In a test, `assert not grade(...)` would then always hold."""

from gpro_data.grading import grader


def raise_grader_bugs(monkeypatch):
    def raise_again(*_):
        raise

    monkeypatch.setattr(grader.log, "exception", raise_again)


def break_grader(monkeypatch, trigger):
    """The grader fails on any response with `trigger` in it, and deals with that as it does in use."""
    visible_part = grader.visible_part

    def with_a_bug(response):
        if trigger in response:
            raise IndexError("a planted bug")
        return visible_part(response)

    monkeypatch.setattr(grader, "visible_part", with_a_bug)
    monkeypatch.setattr(grader.log, "exception", type(grader.log).exception.__get__(grader.log))
