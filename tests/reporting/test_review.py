import http.client
import json
import re
import threading
from urllib.parse import urlencode

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.reporting.review import review_server
from gpro_data.store.database import Store
from support.chat_server import completion, judgement
from support.datasets import digit_rows, write_jsonl
from support.openai_server import PLANTED, record_of

RESPONSE = "I see <img src=x onerror=\"document.title='taken'\"> nine dots. The answer is 9."
PERSONS = "SELECT cause FROM causes JOIN samples USING (sample_id) WHERE teacher = 'person' ORDER BY place, sample_id"


@pytest.fixture
def teacher(serve):
    def respond(request):
        record = record_of(request)
        cause = PLANTED.get(record["student_response"], "perception" if record["gold_answer"] in "12" else "reasoning")
        return completion(judgement(cause, wrong_passage="nine dots", evidence="<b>Fewer</b> are there."))

    return serve(respond)


@pytest.fixture
def teach(teacher):
    return lambda name: gpro_data.attribute(name, skip_audit=True, servers=[teacher.url])


@pytest.fixture
def server(tmp_path, serve, teach, monkeypatch):
    monkeypatch.setattr("gpro_data.reporting.review_items.PAGE_ROWS", 3)
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", digit_rows(tmp_path, 4, first))
        for name, first in (("a", 0), ("train", 4))
    ]
    gpro_data.mine("student", files, servers=[serve(lambda request: completion(RESPONSE)).url], rollouts=0)
    teach("judge")
    with review_server() as started:
        threading.Thread(target=started.serve_forever, args=(0.02,), daemon=True).start()
        yield started
        started.shutdown()


def call(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
    connection.request(method, path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def test_other_sites_and_other_users_get_nothing(server, query):
    secret = f"?token={server.token}"
    item = json.loads(call(server, "GET", f"/items{secret}")[1])["items"][0]
    change = {"sample_id": item["sample_id"], "cause": "unclear"}
    refused = [
        call(server, "GET", "/items"),
        call(server, "GET", f"/image?sample_id={item['sample_id']}&number=0"),
        call(server, "POST", "/label?token=guess", change),
        call(server, "POST", f"/label{secret}", change, Origin="http://other.example"),
        call(server, "GET", f"/items{secret}", Host=f"rebound.example:{server.server_port}"),
    ]
    assert {status for status, _ in refused} == {403}
    assert call(server, "POST", f"/label{secret}", change | {"cause": "'; DROP TABLE labels"})[0] == 400
    assert (server.server_address[0], query(PERSONS)) == ("127.0.0.1", [])


def rows_of(server, **filters):
    return json.loads(call(server, "GET", f"/items?{urlencode({'token': server.token, **filters})}")[1])["items"]


def label(server, item, cause):
    change = {"sample_id": item["sample_id"], "cause": cause}
    assert call(server, "POST", f"/label?token={server.token}", change)[0] == 200


def test_a_persons_label_survives_new_teachers_and_reaches_a_rebuilt_curriculum(server, teach, query):
    def kinds(**options):
        files = gpro_data.build_curriculum(24, **options).folder.glob("data/*.parquet")
        return {row["sample_id"]: row["kind"] for file in files for row in pq.read_table(file).to_pylist()}

    before = kinds()
    flipped, dropped = [item for item in rows_of(server, cause="perception") if item["sample_id"] in before][:2]
    assert before[flipped["sample_id"]] == "perception"
    label(server, flipped, "reasoning")
    label(server, dropped, "bad_question")
    gpro_data.ingest()
    teach("judge")
    teach("a later judge")
    persons = query("SELECT cause, solution IS NOT NULL FROM causes WHERE teacher = 'person' ORDER BY cause")
    assert persons == [("bad_question", True), ("reasoning", True)]
    for after in (kinds(), kinds(teacher="judge")):
        assert after[flipped["sample_id"]] == "reasoning" and dropped["sample_id"] not in after


def test_status_attribute_and_the_report_give_one_perception_share(server, cli, teacher):
    for item in rows_of(server, cause="reasoning"):
        label(server, item, "unclear")
    gpro_data.audit_teacher("judge", servers=[teacher.url], cases=20)
    for printed in (cli("status").out, cli("attribute", "--teacher", "judge", "--server", teacher.url).out):
        assert re.search(r"perception +4 +80%", printed) and re.search(r"unclear +3 +left out", printed)
    assert "80% perception" in gpro_data.report().read_text("utf-8")


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.errors = []
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.goto(server.url)
        yield page


def arrive(page, place):
    """Wait until the row can be labelled."""
    expect(page.locator("#place")).to_have_text(place)
    expect(page.locator("#item")).to_have_attribute("aria-busy", "false")


def press(page, key, place):
    page.keyboard.press(key)
    arrive(page, place)


def test_keys_and_clicks_act_only_on_the_row_on_screen(page, server, query):
    arrive(page, "1 of 8")
    expect(page.locator("#response")).to_have_text(RESPONSE)
    expect(page.locator("#response mark")).to_have_text("nine dots")
    expect(page.locator("#opinions")).to_contain_text("<b>Fewer</b> are there.")
    expect(page.locator("#images img")).to_have_js_property("naturalWidth", 56)
    assert page.title() != "taken"

    # Undoing goes back to the row first, and leaves the label of the next one alone.
    press(page, "j", "2 of 8")
    press(page, "b", "3 of 8")
    expect(page.locator("#saved")).to_have_text(f"Saved row 2 ({rows_of(server)[1]['id']}) as bad question.")
    page.keyboard.press("k")
    press(page, "k", "1 of 8")
    press(page, "n", "2 of 8")
    press(page, "x", "1 of 8")
    assert query(PERSONS) == [("not_a_failure",), ("bad_question",)]
    page.keyboard.press("x")
    expect(page.locator("#saved")).to_contain_text("Took your label off row 1")
    expect(page.locator("#current")).to_contain_text("by judge")
    assert query(PERSONS) == [("bad_question",)]

    # Even the slowest double click labels one row, and Space does not press the button again.
    page.click("button[value=unclear]")
    arrive(page, "2 of 8")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.keyboard.press("Space")
    press(page, "j", "3 of 8")

    # A key that comes just as its row appears was not meant for that row.
    page.evaluate("""() => new MutationObserver((_, observer) => {
        observer.disconnect();
        setTimeout(() => document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "p", bubbles: true })));
    }).observe(document.getElementById("question"), { childList: true })""")
    press(page, "j", "4 of 8")
    expect(page.locator("#notice")).to_contain_text("Nothing was saved for row 4")

    page.focus("#source")
    press(page, "t", "1 of 4")
    page.keyboard.type("rain")
    page.keyboard.press("Escape")
    press(page, "j", "2 of 4")
    assert query(PERSONS) == [("unclear",), ("bad_question",)]
    page.select_option("#cause", "not_a_failure")
    expect(page.locator("#notice")).to_have_text("No failure matches these filters.")
    assert page.errors == []


def test_the_page_says_what_was_saved_when_the_workspace_is_busy_or_a_request_fails(page, query):
    arrive(page, "1 of 8")
    page.keyboard.press("j")
    press(page, "j", "3 of 8")
    page.route("**/label?*", lambda route: route.abort(), times=1)
    page.keyboard.press("u")
    expect(page.locator("#notice")).to_contain_text(re.compile(r"row 3 \(q\d\) was not saved"))
    assert query(PERSONS) == []

    page.route("**/items?*", lambda route: route.abort(), times=1)
    page.keyboard.press("u")
    expect(page.locator("#notice")).to_contain_text("The rows could not be loaded.")
    expect(page.locator("#saved")).to_contain_text("Saved row 3")
    expect(page.locator("#current")).to_have_text("Now unclear, by you")

    with Store(Layout.at(None)).open():
        page.keyboard.press("b")
        expect(page.locator("#notice")).to_contain_text("Waiting for the workspace")
        page.keyboard.type("nnjx")
    arrive(page, "4 of 8")
    assert query(PERSONS) == [("bad_question",)]


def test_pages_follow_a_row_while_labels_take_rows_out_of_the_filter(server):
    def ids(**request):
        return [item["id"] for item in rows_of(server, **request)]

    rows = [rows_of(server, number=number)[0] for number in range(1, 9)]
    names = [row["id"] for row in rows]
    assert sorted(names) == [f"q{number}" for number in range(8)] and ids(row=names[6]) == names[6:]
    for row in rows[1:3]:
        label(server, row, "unclear")
    assert ids(reviewed="yes") == names[1:3]
    assert ids(reviewed="no", after=rows[2]["sample_id"]) == ids(reviewed="no", row=names[1]) == names[3:6]
    assert ids(reviewed="no", before=rows[4]["sample_id"]) == [names[0], names[3]]
    assert ids(before=rows[0]["sample_id"]) == ids(after=rows[7]["sample_id"]) == []


def test_the_address_keeps_the_place_and_an_image_stays_in_view_or_says_why_not(page, server, tmp_path):
    arrive(page, "1 of 8")
    press(page, "u", "2 of 8")
    page.select_option("#reviewed", label="not yet reviewed")
    page.keyboard.press("Escape")
    arrive(page, "1 of 7")
    page.keyboard.type("g6")
    press(page, "Enter", "6 of 7")
    origin = page.inner_text("#origin")
    page.reload()
    arrive(page, "6 of 7")
    assert (page.inner_text("#origin"), page.input_value("#reviewed")) == (origin, "no")
    press(page, "k", "5 of 7")

    page.evaluate("document.getElementById('response').append('a long response\\n'.repeat(200))")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 720})
        page.locator("#opinions").scroll_into_view_if_needed()
        expect(page.locator("#question")).not_to_be_in_viewport()
        expect(page.locator("#images img")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == width

    name = rows_of(server, reviewed="no")[1]["id"]
    (tmp_path / "images" / f"{name[1:]}.png").unlink()
    page.fill("#jump", name)
    press(page, "Enter", "2 of 7")
    expect(page.locator("#images")).to_contain_text(f"{name[1:]}.png: No such file")
    page.fill("#jump", "absent")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_have_text("No failure with the id absent matches these filters.")
