"""A teacher earns trust before its labels count."""

import io
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpro_data
from gpro_data.attribution.failures import PERSON, Label
from gpro_data.attribution.mmrefine import mmrefine_failures
from gpro_data.attribution.planted import planted_failures
from gpro_data.attribution.teachers import batch_api
from gpro_data.attribution.trust import SHORT_AUDIT
from gpro_data.core.layout import Layout
from gpro_data.core.records import Cause
from gpro_data.store.database import Store
from gpro_data.store.runs import mined_run
from support.chat_server import completion, judgement, vllm_card
from support.datasets import digit_rows, noise_image, write_jsonl
from support.failures import mine_failures, unaudited
from support.openai_server import DOLLARS_EACH, MODEL, PLANTED, record_of

ROWS = 12


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    mine_failures(tmp_path, ROWS)
    png = io.BytesIO()
    noise_image(1, (28, 28)).save(png, "PNG")
    monkeypatch.setattr("gpro_data.attribution.planted._png", lambda chart: png.getvalue())  # Drawing is slow.


def says(cause_of):
    return lambda request: completion(judgement(cause_of(record_of(request))))


def always(cause):
    return says(lambda record: cause)


def true_cause(record):
    """A third of the mined failures are misreadings."""
    response = record["student_response"]
    if "is value" in record["question"]:
        return "reasoning" if int(record["question"].split()[-1][:-1]) % 3 else "perception"
    return PLANTED.get(response) or response.split()[0]


def label_as_a_person(query, rows):
    store = Store(Layout.at(None))
    run_id = mined_run(store).run_id
    causes = {each: true_cause({"question": text, "student_response": ""}) for each, text in query(rows)}
    store.write(labels=[Label(Cause(cause)).row(run_id, each, PERSON, PERSON) for each, cause in causes.items()])


def test_a_teacher_that_guesses_is_stopped_with_the_evidence_and_is_not_asked_again(serve, cli, query):
    server = serve(always("reasoning"))
    command = ("attribute", "--teacher", "judge", "--server", server.url)
    for outcome in (cli(*command), cli(*command), cli(*command, "--dry-run")):
        assert outcome.code == 1 and "no better than guessing" in outcome.err and "--skip-audit" in outcome.err
        assert "Of 20 perception failures it labelled 20 reasoning" in outcome.err
    assert len(server.requests) == SHORT_AUDIT
    assert query("FROM attributions") == query("FROM stale_labels") == []
    assert re.search(r"judge +failed \(planted\) +20 of 40 +50% \(42% to 58%\) +0", cli("status").out)

    assert cli("audit-teacher", *command[1:], "--cases", 2).code == 0
    assert cli(*command).code == 1  # Two cases do not replace forty.

    insisted = cli(*command, "--skip-audit")
    assert (insisted.code, len(server.requests)) == (0, SHORT_AUDIT + ROWS)
    card = (gpro_data.build_curriculum(targets="answers").folder / "README.md").read_text()
    page = gpro_data.report().read_text()
    for shown in (insisted.out, cli("status").out, card, page):
        assert "judge is no better than guessing on planted cases" in shown and "50% (42% to 58%)" in shown
    assert "0% perception" not in page and "Cause (" not in insisted.out


def test_unaudited_labels_are_flagged_and_stop_counting_if_their_teacher_then_fails(serve, cli, query):
    url = serve(always("reasoning")).url
    assert unaudited("judge", servers=[url]).trust.causes_in_doubt
    assert "judge has not passed an audit" in cli("status").out and "Causes unknown" in gpro_data.report().read_text()
    assert "used only if you insist" in cli("audit-teacher", "--teacher", "judge", "--server", url, "--cases", 40).out
    assert (query("FROM causes"), len(query("FROM attributions"))) == ([], ROWS)
    assert f"Its {ROWS} labels are not used" in cli("status").out
    assert unaudited("judge", servers=[url]).run.causes == {"reasoning": ROWS}
    gpro_data.audit_teacher("judge", servers=[url], cases=2)
    assert query("FROM causes") == []


def test_insisting_on_a_failed_teacher_displaces_no_better_label(serve, query):
    gpro_data.attribute("good", servers=[serve(says(true_cause)).url], limit=4)
    gpro_data.audit_teacher("bad", servers=[url := serve(always("reasoning")).url], cases=SHORT_AUDIT)
    unaudited("bad", servers=[url])
    assert query("SELECT teacher, count(*) FROM causes GROUP BY 1 ORDER BY 1") == [("bad", ROWS - 4), ("good", 4)]


@pytest.mark.parametrize("batch", [False, True])
def test_the_audit_is_in_the_estimate_and_under_the_cap_and_a_stopped_one_goes_on(openai_at, query, batch):
    fake, options = openai_at(), {"batch": batch, "reply_tokens": 300, "yes": True}
    with_it, without = (gpro_data.attribute(MODEL, dry_run=True, skip_audit=skip, **options) for skip in (False, True))
    assert (with_it.estimate.rows, with_it.estimate.audit_cases) == (ROWS, SHORT_AUDIT)
    assert with_it.estimate.output_tokens == 300 * (ROWS + SHORT_AUDIT)
    assert with_it.estimate.dollars > 3 * without.estimate.dollars and fake.server.requests == []

    with pytest.raises(gpro_data.GproError, match="raise --max-cost"):
        gpro_data.attribute(MODEL, max_cost=0.03, **options)
    assert 0 < fake.dollars <= 0.03 and query("FROM attributions") == []
    result = gpro_data.attribute(MODEL, **options)
    assert (result.remaining, result.trust.causes_in_doubt, fake.billed.total()) == (0, False, ROWS + SHORT_AUDIT)
    assert result.workspace_spending == pytest.approx((ROWS + SHORT_AUDIT) * DOLLARS_EACH / (1 + batch))


def test_one_question_covers_the_audit_and_the_labels(openai_at, cli, monkeypatch):
    fake = openai_at()
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert f"Send 40 audit cases and, if it passes, {ROWS} failures" in cli("attribute", "--teacher", MODEL).err
    assert fake.server.requests == []


def test_no_failure_is_submitted_while_the_audits_batch_is_open_or_after_it_failed(openai_at, monkeypatch):
    fake = openai_at()
    fake.reply = completion(judgement("reasoning"))
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(batch_api._Batcher, "_collect_if_ended")
        gpro_data.attribute(MODEL, batch=True, yes=True)
    with pytest.raises(gpro_data.GproError, match="waits in an open batch"):
        gpro_data.attribute(MODEL, yes=True)
    with pytest.raises(gpro_data.GproError, match="no better than guessing"):
        gpro_data.attribute(MODEL, batch=True, yes=True)
    assert (len(fake.batches), fake.billed.total()) == (1, SHORT_AUDIT)


def test_a_teacher_whose_replies_were_cut_off_can_sit_those_cases_again(serve):
    def respond(request):
        is_cut = request.body["max_completion_tokens"] < 100 and true_cause(record_of(request)) == "perception"
        return completion("", finish_reason="length") if is_cut else says(true_cause)(request)

    server = serve(respond)
    with pytest.raises(gpro_data.GproError, match=r"labelled 20 no label.*--retry-problems"):
        gpro_data.attribute("judge", servers=[server.url], reply_tokens=10, concurrency=1)
    assert gpro_data.attribute("judge", servers=[server.url], retry_problems=True).remaining == 0
    assert len(server.requests) == SHORT_AUDIT + 20 + ROWS


def test_a_local_teacher_is_audited_too(student, query, monkeypatch):
    monkeypatch.setattr("gpro_data.attribution.teachers.teacher.read_letter", lambda _: Label(Cause.REASONING))
    with pytest.raises(gpro_data.GproError, match="no better than guessing"):
        gpro_data.attribute(str(student), prompt="simple", reply_tokens=4)
    assert query("SELECT cases_from, verdict FROM audits") == [("planted", "failed")]


def test_improve_trains_on_no_label_of_a_teacher_that_guesses(student, serve, cli, tmp_path):
    data, server = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 8)), serve(always("reasoning"))
    asking = ("--prompt", "plain", "--max-new-tokens", 4, "--teacher", "judge", "--teacher-server", server.url)
    outcome = cli("improve", "--model", student, "--data", data, *asking, "--workspace", "new")
    assert outcome.code == 1 and "no better than guessing" in outcome.err and len(server.requests) == SHORT_AUDIT
    assert gpro_data.status(workspace="new").curriculum is None


def test_the_share_is_corrected_for_the_misreadings_that_a_teacher_misses(serve, cli):
    missed = {failure.response for _, failure in list(planted_failures(SHORT_AUDIT))[::4]}

    def finds_half(record):
        is_missed = record["student_response"] in missed or record["question"].endswith((" 0?", " 6?"))
        return "reasoning" if is_missed else true_cause(record)

    printed = cli("attribute", "--teacher", "judge", "--server", serve(says(finds_half)).url).out
    (labeller,) = gpro_data.status().trust.labellers
    assert (labeller.perception_share, labeller.corrected.share) == pytest.approx((1 / 6, 1 / 3))
    for shown in (printed, cli("status").out, gpro_data.report().read_text()):
        assert f"judge labelled 17% perception. That is {labeller.corrected} when corrected" in shown


def test_a_persons_labels_score_each_teacher_and_can_audit_a_new_one(serve, cli, query):
    unaudited("first", servers=[serve(always("reasoning")).url])
    second = serve(says(true_cause))
    command = ("audit-teacher", "--teacher", "second", "--server", second.url, "--cases-from", "review")
    assert "gpro-data review" in cli(*command).err
    label_as_a_person(query, "SELECT sample_id, question FROM samples WHERE question NOT LIKE '% 1_?'")
    assert cli(*command).code == cli(*command).code == 0 and len(second.requests) == 10
    shown = cli("status").out
    assert re.search(r"first +undecided \(review\) +6 of 10", shown) and re.search(r"second .* 10 of 10", shown)


@pytest.fixture
def mmrefine(tmp_path):
    """In the published layout: 60 usable responses, of which each begins with its cause."""

    def row(number, error_type, image):
        cause = "perception" if error_type == "Perception Error" else "reasoning"
        return {
            "id": str(number // 4),
            "question": f"How long is side {number // 4}? <image1>",
            "image": {"bytes": image, "path": "1.png"} if image else None,
            "answer": "6",
            "initial_solution": f"{cause} {number}",
            "solution_label": "incorrect" if error_type else "correct",
            "error_type": error_type,
        }

    image = (tmp_path.parent / f"failures-{ROWS}" / "image.png").read_bytes()
    kinds = ["Perception Error", "Spatial Reasoning Error", "Calculation Error"]
    rows = [row(n, kinds[n % 3], image) for n in range(60)] + [row(60, None, image), row(61, kinds[2], None)]
    (folder := tmp_path / "copy" / "data").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "MMRefine_test.parquet")
    return folder / "MMRefine_test.parquet"


def test_mmrefine_is_read_from_a_file_a_folder_or_the_hub(mmrefine, monkeypatch, tmp_path):
    def read(path):
        return [(cause, failure.question.sample_id, failure.response) for cause, failure in mmrefine_failures(path)]

    cases = read(mmrefine)
    assert len({sample_id for _, sample_id, _ in cases}) == 60
    assert all(response.startswith(cause) for cause, _, response in cases)
    assert [cause for cause, _, _ in cases[:40]] == ["perception", "reasoning"] * 20
    monkeypatch.setattr(
        "gpro_data.attribution.mmrefine.HUB_ID", str(tmp_path / "copy")
    )  # `datasets` reads it as it would there.
    assert read(None) == read(tmp_path / "copy") == cases


def test_real_cases_overrule_planted_ones_and_are_never_trained_on(mmrefine, serve, cli, query):
    def only_finds_planted_causes(record):
        return true_cause(record) if record["student_response"] in PLANTED else "reasoning"

    server = serve(says(only_finds_planted_causes))
    assert gpro_data.attribute("judge", servers=[server.url], limit=2).run.causes == {"reasoning": 2}
    outcome = cli("audit-teacher", "--teacher", "judge", "--server", server.url, "--cases-from", f"mmrefine={mmrefine}")
    assert "40 of 60 MMRefine cases" in outcome.out and "Gio Paik" in outcome.out
    assert "Gio Paik" in gpro_data.report().read_text()
    with pytest.raises(gpro_data.GproError, match=r"no better than guessing.*MMRefine"):
        gpro_data.attribute("judge", servers=[server.url])
    assert (query("FROM causes"), len(query("FROM samples"))) == ([], ROWS)
    with pytest.raises(gpro_data.GproError, match=r"No row .* can be trained on"):  # They all show MMRefine's image.
        gpro_data.build_curriculum()


def test_a_served_teacher_is_known_again_by_its_replies_to_mmrefine(mmrefine, serve):
    server = serve(says(true_cause), card=vllm_card("judge", "weights"))
    gpro_data.audit_teacher("judge", servers=[server.url], cases_from=mmrefine, cases=20)
    assert gpro_data.attribute("judge", servers=[server.url]).estimate.audit_cases == 0


@pytest.mark.parametrize(
    ("cases_from", "said"),
    [("mmrefin", "Give --cases-from"), ("gpro-run", "no Parquet file"), ("other.parquet", "is not MMRefine")],
)
def test_other_cases_are_refused(cli, cases_from, said):
    pq.write_table(pa.table({"question": ["Why?"]}), "other.parquet")
    assert said in cli("audit-teacher", "--teacher", "gpt-4", "--dry-run", "--cases-from", cases_from).err
