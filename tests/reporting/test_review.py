import http.client
import json
import os
import shutil
import threading

import pytest

import gpro_data
from gpro_data.reporting.review import review_server
from support.chat_server import completion, judgement
from support.datasets import digit_rows, write_jsonl
from support.openai_server import record_of

RESPONSE = "I see <img src=x onerror=\"document.title='taken'\"> nine dots. The answer is 9."
PERSONS = "SELECT cause FROM causes JOIN samples USING (sample_id) WHERE teacher = 'person' ORDER BY place, sample_id"


@pytest.fixture
def teach(serve):
    def respond(request):
        cause = "perception" if record_of(request)["gold_answer"] in "12" else "reasoning"
        return completion(judgement(cause, wrong_passage="nine dots", evidence="<b>Fewer</b> are there."))

    return lambda name: gpro_data.attribute(name, servers=[serve(respond).url])


@pytest.fixture
def server(tmp_path, serve, teach, monkeypatch):
    monkeypatch.setattr("gpro_data.reporting.review_items.PAGE_ROWS", 3)
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", digit_rows(tmp_path, 4, first)) for name, first in (("a", 0), ("b", 4))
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


def test_a_persons_label_outranks_any_models_and_keeps_its_solution(server, teach, query):
    item = json.loads(call(server, "GET", f"/items?token={server.token}")[1])["items"][0]
    call(server, "POST", f"/label?token={server.token}", {"sample_id": item["sample_id"], "cause": "bad_question"})
    gpro_data.ingest()
    teach("a later judge")
    assert query("SELECT cause, solution IS NOT NULL FROM causes WHERE teacher = 'person'") == [("bad_question", True)]
    assert gpro_data.build_curriculum(28, teacher="judge").manifest.distinct_rows == 7


def test_reviewing_by_keyboard_in_a_browser(server, query):
    browser_path = shutil.which("chromium") or shutil.which("google-chrome")
    if browser_path is None:
        assert not os.environ.get("CI"), "CI must install chromium"
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path, args=["--disable-quic"]).new_page()
        page.goto(server.url)
        expect(page.locator("#place")).to_have_text("1 of 8")
        expect(page.locator("#response")).to_have_text(RESPONSE)
        expect(page.locator("#response mark")).to_have_text("nine dots")
        expect(page.locator("#opinions")).to_contain_text("<b>Fewer</b> are there.")
        expect(page.locator("#images img")).to_have_js_property("naturalWidth", 56)
        assert page.title() != "taken"

        for key in "nbujk":
            page.keyboard.press(key)
        expect(page.locator("#place")).to_have_text("4 of 8")
        for key in "kx":
            page.keyboard.press(key)
        expect(page.locator("#place")).to_have_text("3 of 8")
        expect(page.locator("#current")).to_contain_text("by judge")
        assert query(PERSONS) == [("not_a_failure",), ("bad_question",)]

        page.select_option("#source", "b")
        expect(page.locator("#place")).to_have_text("1 of 4")
        page.select_option("#cause", "unclear")
        expect(page.locator("#notice")).to_have_text("No failure matches these filters.")
