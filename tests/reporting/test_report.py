import os
import shutil

import pytest

import gpro_data
from gpro_data.reporting.findings import MAX_GROUPS, perception_rates
from support.chat_server import completion, judgement
from support.datasets import digit_rows, write_jsonl
from support.training import train

MARKUP = '<img src=x onerror="document.title=1"></dd></style><script>document.title=1</script>{{ 7*7 }}'
SECTIONS = [
    "funnel",
    "changes",
    "causes",
    "routes",
    "evaluations",
    "difficulty",
    "lengths",
    "training",
    "teachers",
    "examples",
]


def test_the_whole_loops_report_stands_alone_and_shows_data_as_text(student, serve, tmp_path, cli, query):
    rows = [
        row | {"question": f"{row['question']} {MARKUP}", "category": f"<b>{n % 2}"}
        for n, row in enumerate(digit_rows(tmp_path, 40))
    ]
    asking = {"prompt": "plain", "max_new_tokens": 48}
    gpro_data.mine(student, f"<i>rows={write_jsonl(tmp_path / 'rows.jsonl', rows)}", holdout=0.3, **asking)
    gpro_data.mine(student, held_out=True, **asking)
    gpro_data.attribute("probe")
    gpro_data.attribute("<u>teacher", servers=[serve(lambda request: completion(judgement(evidence=MARKUP))).url])
    train(gpro_data.build_curriculum(24).folder)
    (result,) = gpro_data.evaluate()
    outcome = cli("report", "--out", "shared/page.html")
    assert (outcome.code, outcome.out) == (0, "shared/page.html\n")
    assert str(tmp_path.parent) not in (tmp_path / "shared" / "page.html").read_text()

    browser_path = shutil.which("chromium") or shutil.which("google-chrome")
    if browser_path is None:
        assert not os.environ.get("CI"), "CI must install chromium"
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, requested = playwright.chromium.launch(executable_path=browser_path).new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto((tmp_path / "shared" / "page.html").as_uri())
        assert [url for url in requested if not url.startswith("data:")] == [page.url]
        assert page.eval_on_selector_all("section", "all => all.map(each => each.id)") == SECTIONS
        assert page.locator("script, u, img[src=x]").count() == 0
        assert page.locator("#examples").inner_text().count(MARKUP) == 6  # Three failures' questions and evidence.
        assert all(page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth)"))
        assert "<b>1" in page.inner_text("#causes") and "<u>teacher and probe" in page.inner_text("#teachers")
        failed = round(result.base.questions * (1 - result.base.accuracy))
        assert f"{result.against_base.fixed} of {failed}" in page.inner_text("#changes")
        assert "Perception" in page.inner_text("#changes") and "Unlabelled" not in page.inner_text("#changes")


def test_a_report_can_be_written_at_any_stage(tmp_path, cli, mined):
    assert cli("report").code == 0 and "<h2>Difficulty" in (mined / "report.html").read_text()
    gpro_data.ingest(write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 2)), workspace="read")
    assert "From rows to a curriculum" in gpro_data.report(workspace="read").read_text()
    assert cli("report", "--out", "rows.jsonl").code == 2 and cli("report", "--workspace", "absent").code == 1


def test_many_categories_are_merged_and_nothing_is_lost():
    rates = perception_rates({f"c{n}": {"perception": n, "reasoning": 1, "unclear": 9} for n in range(500)})
    assert len(rates) == MAX_GROUPS and rates[-1].name == "489 others"
    assert (sum(rate.hits for rate in rates), sum(rate.total for rate in rates)) == (124_750, 125_250)
