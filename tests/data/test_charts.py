import json
import re

from hypothesis import given
from hypothesis import strategies as st

from gpro_data.data.charts import MARKS, invent_charts, write_charts
from gpro_data.grading import grade


@given(st.integers(0, 10_000))
def test_each_answer_follows_from_its_facts_and_each_solution_is_right(seed):
    for chart, questions in invent_charts(2, seed):
        for question in questions:
            named = [label for label in re.findall(r"\w+", question.question) if label in chart.values]
            values = [chart.values[label] for label in named] or [len(chart.values)]
            assert [int(fact.answer) for fact in question.facts] == values
            if question.category == "comparison":
                pick = max if "larger" in question.question else min
                assert chart.values[question.answer] == pick(values)
            else:
                assert int(question.answer) == (values[0] - values[1] if "than" in question.question else sum(values))
            assert grade(question.solution, question.answer, question=question.question).correct


def test_every_kind_of_chart_and_question_is_written(tmp_path):
    rows = list(map(json.loads, write_charts(str(tmp_path / "rows.jsonl"), 4).read_text().splitlines()))
    assert {chart.kind for chart, _ in invent_charts(4, 0)} == set(MARKS)
    assert {row["category"] for row in rows} == {"look-up", "counting", "comparison", "arithmetic"}
    assert len({(tmp_path / row["image"]).read_bytes() for row in rows}) == 4


def test_different_seeds_share_no_chart():
    first, second = ({tuple(chart.values.items()) for chart, _ in invent_charts(200, seed)} for seed in (1, 2))
    assert not first & second
