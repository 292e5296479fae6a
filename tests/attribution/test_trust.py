"""Audits, verification by probes, and agreement between teachers."""

import re

import pytest

import gpro_data
from gpro_data.attribution.agreement import cohens_kappa, wilson_interval
from gpro_data.attribution.planted import planted_failures
from gpro_data.data.charts import invent_charts
from gpro_data.grading import Outcome, grade
from support.chat_server import completion, judgement
from support.openai_server import record_of


def test_planted_failures_are_wrong_for_the_planted_reason_alone_and_look_alike():
    cases = list(planted_failures(300))
    charts = [chart for chart, _ in invent_charts(150, 1000)]
    for number, (cause, failure) in enumerate(cases):
        question, response = failure.question, failure.response
        assert grade(response, question.answers, question=question.text).outcome is Outcome.WRONG
        read = {label: int(value) for label, value in re.findall(r"(\w+) is (\d+)[,.] ", response)}
        first, second = read.values()
        follows = first + second if "sum" in question.text else first - second
        follows = max(read, key=read.get) if "Which" in question.text else follows
        misread = any(charts[number // 2].values[label] != value for label, value in read.items())
        assert misread == response.endswith(f" {follows}.") == (cause == "perception")
    for (_, one), (_, other) in zip(cases[::2], cases[1::2], strict=True):
        assert re.sub(r"\d", "0", one.response) == re.sub(r"\d", "0", other.response)
    assert len({failure.question.sample_id for _, failure in cases}) == 300


def test_an_audit_gives_a_confusion_matrix_and_is_never_paid_for_twice(serve, cli):
    planted = {failure.response: cause for cause, failure in planted_failures(12)}

    def misses_most_misreadings(request):
        record = record_of(request)
        assert request.images[0].size == (512, 512)
        seen = planted[record["student_response"]] == "perception" and "sum" in record["question"]
        return completion(judgement("perception" if seen else "reasoning"))

    server = serve(misses_most_misreadings)
    arguments = ("audit-teacher", "--teacher", "judge", "--server", server.url, "--cases", 12)
    assert "right on 8 of 12 planted cases" in cli(*arguments).out
    confusion = cli(*arguments, "--json").json["confusion"]
    assert confusion == {"perception": {"perception": 2, "reasoning": 4}, "reasoning": {"reasoning": 6}}
    assert len(server.requests) == 12


def test_statistics_match_worked_examples():
    assert cohens_kappa({"a": {"a": 20, "b": 5}, "b": {"a": 10, "b": 15}}) == pytest.approx(0.4)
    assert cohens_kappa({"a": {"a": 9}}) is None
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_verify_puts_the_teachers_facts_to_the_student_and_leaves_its_labels(mined, serve, query, cli):
    def respond(request):
        facts = [{"question": "How many rows are there?", "answer": "9"}]  # The student only ever says 1 to 4.
        return completion(judgement("reasoning" if len(server.requests) == 1 else "perception", visual_facts=facts))

    server = serve(respond)
    outcome = cli(
        "attribute",
        "--teacher",
        "judge",
        "--skip-audit",
        "--server",
        server.url,
        "--limit",
        4,
        "--verify",
        "--concurrency",
        1,
    )
    assert "judge and probes agree on 75% of 4 failures" in outcome.out
    assert query("SELECT cause, probe_cause FROM verified WHERE cause != probe_cause") == [("reasoning", "perception")]
    assert query("SELECT count(*) FROM causes WHERE cause = 'reasoning'") == [(0,)]


def test_several_teachers_are_compared_and_a_curriculum_can_follow_one(mined, serve):
    probed = gpro_data.attribute("probe")
    result = gpro_data.attribute(
        "judge", skip_audit=True, verify=False, servers=[serve(lambda request: completion(judgement("perception"))).url]
    )
    (agreement,) = result.agreements
    assert (agreement.first, agreement.second, agreement.kappa) == ("judge", "probe", pytest.approx(0))
    assert agreement.confusion == {"perception": probed.causes}
    assert set(gpro_data.build_curriculum(20).manifest.teachers) == {"judge"}
    assert set(gpro_data.build_curriculum(20, teacher="probe").manifest.teachers) == {"probe"}
