import json
import re
import shutil

import gpro_data
from gpro_data.attribution.failures import PERSON, Label
from gpro_data.core.layout import Layout
from gpro_data.core.records import Cause
from gpro_data.reporting.findings import MAX_GROUPS, perception_rates
from gpro_data.store.database import Store
from gpro_data.store.runs import mined_run
from support.chat_server import completion, judgement
from support.datasets import digit_rows, write_jsonl
from support.openai_server import PLANTED, record_of
from support.training import train

MARKUP = '<img src=x onerror="document.title=1"></dd></style><script>document.title=1</script>{{ 7*7 }}'
FLIP_ANSWERS = f"""
UPDATE marks SET score = 1 - (SELECT score FROM marks base WHERE base.role = 'base' AND base.position = marks.position)
WHERE role = 'model';
UPDATE responses SET response = 'Now {MARKUP}' WHERE run_id IN (SELECT run_id FROM marks WHERE role = 'model')
"""
TOO_WIDE = "all => all.filter(each => each.getBoundingClientRect().right > 390).map(each => each.innerText)"
PAGE_AND_INK = "['backgroundColor', 'color'].map(name => +getComputedStyle(document.body)[name].match(/\\d+/)[0])"
SECTIONS = [
    "funnel",
    "changes",
    "changed",
    "causes",
    "routes",
    "evaluations",
    "difficulty",
    "lengths",
    "rounds",
    "training",
    "teachers",
    "examples",
]


def test_the_whole_loops_report_stands_alone_and_shows_data_as_text(student, serve, tmp_path, cli, query, browser):
    rows = [
        row | {"question": f"{row['question']} {MARKUP}", "category": f"<b>{n % 2}"}
        for n, row in enumerate(digit_rows(tmp_path, 40))
    ]
    asking = {"prompt": "plain", "max_new_tokens": 48}
    gpro_data.mine(student, f"<i>rows={write_jsonl(tmp_path / 'rows.jsonl', rows)}", holdout=0.3, **asking)
    gpro_data.mine(student, held_out=True, **asking)
    gpro_data.attribute("probe")
    gpro_data.attribute(
        "<u>teacher", skip_audit=True, servers=[serve(lambda request: completion(judgement(evidence=MARKUP))).url]
    )
    trained = train(gpro_data.build_curriculum(24).folder)
    (result,) = gpro_data.evaluate()
    first = shutil.copytree(trained.checkpoint, trained.checkpoint.with_name("first" + "w" * 60))
    description = json.loads((trained.checkpoint / "gpro.json").read_text())
    (trained.checkpoint / "gpro.json").write_text(json.dumps(description | {"parent": first.name}))

    # Every answer changes, so that there is something to show whatever so short a training did.
    store = Store(Layout.at(None))
    with store.open() as database:
        database.execute(FLIP_ANSWERS)
    outcome = cli("report", "--out", "shared/page.html")
    assert (outcome.code, outcome.out) == (0, "shared/page.html\n")
    assert str(tmp_path.parent) not in (tmp_path / "shared" / "page.html").read_text()

    with browser.new_context() as context:
        page, requested = context.new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto((tmp_path / "shared" / "page.html").as_uri())
        assert [url for url in requested if not url.startswith("data:")] == [page.url]
        assert page.eval_on_selector_all("section", "all => all.map(each => each.id)") == SECTIONS
        assert page.locator("script, u, img[src=x]").count() == 0
        assert page.locator("#examples").inner_text().count(MARKUP) == 6  # Three failures' questions and evidence.
        assert all(page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth)"))
        assert "<b>1" in page.inner_text("#causes") and "<u>teacher and probe" in page.inner_text("#teachers")
        failed = round(result.base.questions * (1 - result.base.accuracy))
        assert f"{failed} of {failed}" in page.inner_text("#changes")
        assert "Perception" in page.inner_text("#changes") and "Unlabelled" not in page.inner_text("#changes")
        assert "Causes are model-labelled" in page.inner_text("body")

        answers = query("SELECT question, answer, response, score FROM scores WHERE role = 'base'")
        for kind, score in (("fixed", 0), ("broke", 1)):
            expected = [
                [question, gold, before, f"Now {MARKUP}"] for question, gold, before, s in answers if s == score
            ]
            shown = page.locator(f"#changed .{kind}").all()
            assert len(shown) == min(3, len(expected)) > 0
            assert all(e.locator("dd").all_inner_texts() in expected and e.locator("img").count() for e in shown)
        assert re.findall(r"^\d\. (\S+)", page.inner_text("#rounds"), re.M) == [first.name, trained.checkpoint.name]
        stages = page.locator("#training table").last.locator("tbody tr").all_inner_texts()
        for stage, line in zip(trained.outcome.stages, stages, strict=True):
            assert stage.name in line and f"{stage.accuracy:.1%}" in line and str(stage.change or "") in line
            assert ("kept" in line) == stage.kept

        page.set_viewport_size({"width": 390, "height": 800})
        assert page.eval_on_selector_all("table, article, .bars", TOO_WIDE) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        light = page.evaluate(PAGE_AND_INK)
        page.emulate_media(color_scheme="dark")
        dark = page.evaluate(PAGE_AND_INK)
        assert light[0] > 200 > 60 > light[1] and dark[1] > 200 > 60 > dark[0]

        # A person finds that the base was right after all, on every failure but one.
        ids = [each for (each,) in query("SELECT sample_id FROM scores WHERE role = 'base' AND score = 0")]
        causes = [Cause.REASONING] + [Cause.NOT_A_FAILURE] * (failed - 1)
        run_id = mined_run(store).run_id
        store.write(labels=[Label(c).row(run_id, each, PERSON, PERSON) for each, c in zip(ids, causes, strict=True)])
        page.goto(gpro_data.report().as_uri())
        assert re.findall(r"(.*): fixed", page.inner_text("#changes")) == ["Reasoning"]
        assert f"Left out: {failed - 1} labelled “not a failure”" in page.inner_text("#changes")
        assert page.locator("#changed .fixed").count() == 1
        assert f"A person labelled {failed} of the failures" in page.inner_text("body")
        assert "by a person" in page.inner_text("#examples")

        with store.open() as database:  # As a benchmark's rows are.
            database.execute("UPDATE marks SET sample_id = 'other' || sample_id")
        page.goto(gpro_data.report().as_uri())
        assert page.locator("#changed img").count() == 0 and "No image is shown" in page.inner_text("#changed")


def test_a_report_can_be_written_at_any_stage(tmp_path, cli, mined):
    assert cli("report").code == 0 and "<h2>Difficulty" in (mined / "report.html").read_text()
    gpro_data.ingest(write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 2)), workspace="read")
    assert "From rows to a curriculum" in gpro_data.report(workspace="read").read_text()
    assert cli("report", "--out", "rows.jsonl").code == 2 and cli("report", "--workspace", "absent").code == 1


def test_many_categories_are_merged_and_nothing_is_lost():
    rates = perception_rates({f"c{n}": {"perception": n, "reasoning": 1, "unclear": 9} for n in range(500)})
    assert len(rates) == MAX_GROUPS and rates[-1].name == "489 others"
    assert (sum(rate.hits for rate in rates), sum(rate.total for rate in rates)) == (124_750, 125_250)


def test_habits_are_counted_and_a_few_causes_are_no_headline(tmp_path, serve, cli):
    def student(request):
        if "picture a?" in request.text:
            return completion("I look again. " * 20, finish_reason="length")
        return completion("I cannot say." if "picture b?" in request.text else "9")

    def teacher(request):
        record = record_of(request)
        cause = "perception" if "picture c?" in record["question"] else "unclear"
        return completion(judgement(PLANTED.get(record["student_response"], cause)))

    gpro_data.mine(
        "m", write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 5)), servers=[serve(student).url], rollouts=0
    )
    gpro_data.attribute("judge", servers=[serve(teacher).url])
    shown, page = cli("status").out, gpro_data.report().read_text()
    assert "1 repeat themselves until the token cap, 1 end without an answer" in shown
    assert re.search(r"Loops.*?1 of 5.*?No answer.*?1 of 5", page, re.DOTALL)
    assert all("no fair sample of the 3 unclear ones" in each for each in (shown, page))
    assert "25% have a cause" in page and "<b>100% perception" not in page


def test_a_run_whose_source_was_removed_is_not_the_latest(mined, serve, tmp_path, cli):
    first, server = gpro_data.status().runs[0], serve(lambda request: completion("9"))
    later = write_jsonl(tmp_path / "later.jsonl", digit_rows(tmp_path, 3, first=50))
    gpro_data.mine("other", later, servers=[server.url], rollouts=0)
    assert cli("remove-source", "later").code == 0
    assert mined_run(Store(Layout.at(None))).run_id == first.run_id and gpro_data.report().is_file()
    assert "Next: gpro-data attribute --teacher probe --workspace gpro-run" in cli("status", "-w", mined).out
