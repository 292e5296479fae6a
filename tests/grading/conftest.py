import pytest

from support.grader_bugs import raise_grader_bugs


@pytest.fixture(autouse=True)
def loud_grader(monkeypatch):
    raise_grader_bugs(monkeypatch)
