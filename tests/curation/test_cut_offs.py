import pytest

import gpro_data
from support.chat_server import completion
from support.datasets import digit_rows, write_jsonl

WORKING = " ".join(
    f"In {2000 + year} the bar reads {year * 37 % 101}, so the sum is {year * 53}." for year in range(30)
)
LOOP = "Let me look at the chart. " + "Wait, I should check the axis again. " * 12


@pytest.fixture
def mine_replies(serve, tmp_path, cli):
    """One row for each reply, which is a text and its finish reason."""

    def mine(*replies):
        def respond(request):
            text, ending = replies[int(request.text[4]) if request.text.startswith("Row") else 0]
            return completion(text, finish_reason=ending)

        rows = [
            row | {"question": f"Row {place}: how tall?", "answer": "77"}
            for place, row in enumerate(digit_rows(tmp_path, len(replies)))
        ]
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return cli("mine", "--model", "m", "--data", data, "--server", serve(respond).url, "--rollouts", 0)

    return mine


def test_responses_that_loop_ramble_or_never_answer_are_counted_apart(mine_replies, query, cli):
    capped = [LOOP, "0, " * 40, "\\boxed{5} " + LOOP, WORKING, "The", "\\boxed{77} " + LOOP]
    mine_replies(*((text, "length") for text in capped), ("I cannot tell.", "stop"), ("5", "stop"))
    habits = query("SELECT habit FROM samples LEFT JOIN habits USING (sample_id) ORDER BY position")
    assert [habit for (habit,) in habits] == ["loops", "loops", "loops", "rambles", "rambles", None, "no answer", None]
    assert gpro_data.attribute("probe").habits == {"loops": 3, "rambles": 2, "no answer": 1}
    assert "3 repeat themselves" in cli("attribute", "--teacher", "probe").out


@pytest.mark.parametrize(("texts", "raise_cap"), [([LOOP, LOOP, WORKING], False), ([LOOP, WORKING, WORKING], True)])
def test_a_higher_cap_is_advised_only_where_it_helps(mine_replies, texts, raise_cap):
    advice = mine_replies(*((text, "length") for text in texts)).err
    assert ("Raise --max-new-tokens" in advice) == raise_cap and "repeat themselves" in advice


def test_a_row_whose_response_was_cut_off_still_trains(mine_replies):
    mine_replies(("Add. 70 + 7 = 77. " + LOOP, "length"), (LOOP, "length"), ("Let me see now. It must be 5.", "stop"))
    manifest = gpro_data.build_curriculum().manifest
    assert (manifest.rows, manifest.target_origins) == (3, {"held": 2, "mended student": 1})
