from types import SimpleNamespace

import pytest

from gpro_data.curation.cut_offs import cut_off_advice, is_looping

WORKING = " ".join(
    f"In {2000 + year} the bar reads {year * 37 % 101}, so the sum is {year * 53}." for year in range(30)
)
LOOP = "Let me look at the chart. " + "Wait, I should check the axis again. " * 12


@pytest.mark.parametrize(("text", "loops"), [(LOOP, True), ("0, " * 40, True), (WORKING, False), ("The", False)])
def test_a_loop_is_told_from_long_working(text, loops):
    assert is_looping(text) == loops


@pytest.mark.parametrize(("texts", "raise_cap"), [([LOOP, LOOP, WORKING], False), ([LOOP, WORKING, WORKING], True)])
def test_a_higher_cap_is_advised_only_where_it_helps(texts, raise_cap):
    store = SimpleNamespace(rows=lambda *_: [{"text": text} for text in texts])
    run = SimpleNamespace(run_id="r", ask=SimpleNamespace(max_new_tokens=99))
    advice = cut_off_advice(store, run, SimpleNamespace(cut_off=3, answered=4))
    assert ("Raise --max-new-tokens" in advice) == raise_cap and "repeat themselves" in advice
