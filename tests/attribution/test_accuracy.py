import random
from collections import Counter

import pytest

from gpro_data.attribution.accuracy import balanced_accuracy, corrected_by_recall, corrected_by_sample
from gpro_data.attribution.trust import SHORT_AUDIT, Audit, CaseSet

P, R = "perception", "reasoning"


def labels(rng, count, share):
    return dict(Counter(rng.choices([P, R], [share, 1 - share], k=count)))


def sitting(rng, found, false_alarms, cases=SHORT_AUDIT):
    return {P: labels(rng, cases // 2, found), R: labels(rng, cases // 2, false_alarms)}


def test_the_interval_matches_newcombes_worked_example():
    # His 56/70 against 48/80 differ by 0.0524 to 0.3339, and balanced accuracy is half of one plus that difference.
    rate = balanced_accuracy({P: {P: 56, R: 14, "unclear": 9}, R: {P: 48, R: 32}})
    assert [2 * each - 1 for each in (rate.share, rate.low, rate.high)] == pytest.approx(
        [0.2, 0.0524, 0.3339], abs=1e-4
    )


@pytest.mark.parametrize(
    ("found", "false_alarms", "passes"),
    [(0, 0, (0, 0)), (0.2, 0.2, (0, 0.04)), (0.5, 0.5, (0, 0.04)), (0.75, 0.25, (0.88, 0.96)), (0.5, 0, (0.99, 1))],
)
def test_guessers_fail_the_short_audit_and_useful_teachers_pass(found, false_alarms, passes):
    rng = random.Random(0)
    verdicts = [Audit.of(CaseSet.PLANTED, sitting(rng, found, false_alarms)).verdict for _ in range(1000)]
    assert passes[0] <= verdicts.count("passed") / 1000 <= passes[1] and "undecided" not in verdicts


def test_a_few_hard_cases_condemn_nobody():
    weak = {P: {P: 12, R: 8}, R: {P: 8, R: 12}}
    assert [Audit.of(each, weak).verdict for each in CaseSet] == ["undecided", "undecided", "failed"]
    assert Audit.of(CaseSet.REVIEW, {P: {R: 50}}).verdict == "undecided"


def test_the_corrected_interval_holds_the_true_share(monkeypatch):
    monkeypatch.setattr("gpro_data.attribution.accuracy._DRAWS", 400)
    rng, covered = random.Random(0), 0
    for _ in range(100):
        true = rng.uniform(0.1, 0.9)
        rate = corrected_by_recall(labels(rng, 500, 0.6 * true + 0.1 * (1 - true)), sitting(rng, 0.6, 0.1, cases=200))
        covered += rate.low <= true <= rate.high and rate.high - rate.low < 0.45
    assert covered >= 90


def test_labels_that_the_recalls_cannot_explain_get_no_corrected_share():
    assert corrected_by_recall({P: 900, R: 100}, {P: {P: 50, R: 50}, R: {R: 100}}) is None


def test_reviewing_one_label_more_than_the_other_does_not_bend_the_correction():
    # Of 1,000 failures 500 are misreadings, and it finds 200 of them.
    for reviewed in (10, 200):
        rate = corrected_by_sample({P: 200, R: 800}, {P: {P: reviewed, R: 30}, R: {R: 50}})
        assert rate.low < rate.share == pytest.approx(0.5) and rate.share < rate.high
