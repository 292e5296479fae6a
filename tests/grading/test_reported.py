"""Cases modelled on bug reports against other graders; each names its report."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpro_data.grading import grade

CASES = [json.loads(line) for line in Path(__file__).with_name("reported.jsonl").read_text("utf-8").splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['kind']}")
def test_reported_case_in_a_worker_thread(case):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(
            grade, case["response"], case["answer"], choices=case["choices"], question=case["question"]
        ).result()
    assert result.correct is case["correct"]
