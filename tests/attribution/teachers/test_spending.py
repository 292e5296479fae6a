import pytest

import gpro_data
from gpro_data.attribution.teachers.teacher import choose_teacher
from gpro_data.core.layout import Layout
from gpro_data.remote.chat import Usage
from gpro_data.remote.prices import Price, read_catalogue
from support.chat_server import completion, failure, judgement
from support.failures import mine_failures, unaudited
from support.openai_server import DOLLARS_EACH, MODEL


@pytest.mark.parametrize(
    ("model", "size", "tokens"),
    [
        (MODEL, (1024, 1024), 1229),
        (MODEL, (2048, 2048), 3000),
        ("gpt-4o", (1024, 1024), 765),
        ("gpt-4o", (300, 200), 255),
    ],
)
def test_image_tokens_match_the_published_examples(tmp_path, model, size, tokens):
    assert read_catalogue(tmp_path / "absent").price_of(model).image_tokens(*size) == tokens


def test_cached_tokens_cost_less_and_cache_writes_more():
    details = {"cached_tokens": 400_000, "cache_write_tokens": 200_000}
    usage = Usage(prompt_tokens=10**6, completion_tokens=10**6, prompt_tokens_details=details)
    assert Price(input=1, cached_input=0.05, output=5).charged(usage) == pytest.approx(0.4 + 0.02 + 0.25 + 5)


def test_a_dry_run_needs_no_key_and_sends_nothing(mined, cli, query):
    ((failures,),) = query("SELECT count(*) FROM failures")
    online, batched = (unaudited("gpt-4", dry_run=True, batch=batch).estimate for batch in (False, True))
    assert (online.rows, online.output_tokens, online.host) == (failures, 400 * failures, "api.openai.com")
    assert (
        online.dollars == pytest.approx((online.input_tokens + 5 * online.output_tokens) / 1e6) == 2 * batched.dollars
    )
    outcome = cli("attribute", "--skip-audit", "--teacher", "gpt-4", "--dry-run")
    assert outcome.code == 0 and f"{online.input_tokens:,}" in outcome.out and "$" in outcome.out


def test_spending_matches_the_bill_and_both_model_names_are_stored(mined, openai_at, cli, query):
    fake = openai_at(faulty_one_in=3, trouble=[failure(500), failure(429)])
    outcome = cli("attribute", "--skip-audit", "--teacher", MODEL, "--yes", "--limit", 20)
    assert "spent" in outcome.err and "failures remain unlabelled" in outcome.out
    assert query("SELECT dollars, of_which_unsettled FROM spending") == [(pytest.approx(fake.dollars), 0)]
    assert query("SELECT DISTINCT teacher, teacher_model FROM attributions") == [(MODEL, f"{MODEL}-2026-11-03")]


@pytest.mark.parametrize("batch", [False, True])
def test_the_cap_is_never_passed_and_counts_earlier_runs(mined, openai_at, query, batch):
    fake, counts = openai_at(), []
    for cap in (0.02, 0.02, 0.025):
        with pytest.raises(gpro_data.GproError, match="raise --max-cost"):
            unaudited(MODEL, max_cost=cap, yes=True, batch=batch, reply_tokens=300)
        assert cap - 5 * DOLLARS_EACH < fake.dollars <= cap
        counts.append(fake.billed.total())
    assert counts[0] == counts[1] < counts[2]
    fair = query(f"SELECT sample_id FROM results WHERE result = 'failed' ORDER BY place LIMIT {counts[2] + 16}")
    assert set(query("SELECT sample_id FROM attributions")) <= set(fair)


def test_a_request_whose_reply_was_lost_counts_at_its_worst_case(mined, openai_at, query):
    fake = openai_at(trouble=["drop"])
    unaudited(MODEL, limit=1, yes=True)
    ((dollars, unsettled),) = query("SELECT dollars, of_which_unsettled FROM spending")
    assert dollars > fake.dollars and dollars - unsettled == pytest.approx(DOLLARS_EACH)


def test_a_cap_on_a_model_of_unknown_price_is_refused(mined, serve):
    server = serve(lambda request: completion(judgement()))
    with pytest.raises(gpro_data.GproError, match=r"teachers\.toml"):
        unaudited("judge", servers=[server.url], max_cost=1)
    assert server.requests == []


@pytest.mark.parametrize("model", [MODEL, f"{MODEL}-2026-11-03", "gpt-4o"])
@pytest.mark.parametrize("fields", [{"input": 3}, {"input": 3, "output": 7}])
def test_overriding_a_price_changes_nothing_else(tmp_path, model, fields):
    layout = Layout.at(tmp_path)
    before = choose_teacher(model, layout)
    layout.teachers_file.write_text("\n".join([f'[models."{model}"]', *(f"{k} = {v}" for k, v in fields.items())]))
    after = choose_teacher(model, layout)
    assert (after.key, dict(after.price)) == (before.key, dict(before.price) | fields)


def test_a_new_model_needs_both_prices(tmp_path):
    (tmp_path / "teachers.toml").write_text("[models.mine]\ninput = 3")
    with pytest.raises(gpro_data.GproError, match=r"Fix .*models\.mine\.output"):
        read_catalogue(tmp_path / "teachers.toml")


def test_giving_a_served_teacher_a_price_keeps_it_greedy(tmp_path, serve):
    mine_failures(tmp_path, 1)
    Layout.at(None).teachers_file.write_text("[models.judge]\ninput = 1\noutput = 1")
    server = serve(lambda request: completion(judgement()))
    unaudited("judge", servers=[server.url], yes=True)
    assert server.requests[-1].body.get("temperature") == 0


def test_reasoning_that_shows_only_in_the_total_counts_against_the_cap(tmp_path, serve):
    mine_failures(tmp_path, 10)
    Layout.at(None).teachers_file.write_text("[models.judge]\ninput = 0\noutput = 100")
    reply = completion(judgement(), usage=(100, 20))
    reply.body["usage"]["total_tokens"] = 1100
    server = serve(lambda request: reply)
    with pytest.raises(gpro_data.GproError, match="raise --max-cost"):
        unaudited("judge", servers=[server.url], max_cost=0.35, reply_tokens=50, concurrency=1, yes=True)
    assert (len(server.requests), gpro_data.status().spending) == (3, pytest.approx(0.3))
