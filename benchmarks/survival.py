"""What kill -9 and a failing service cost, on servers on loopback.

    python benchmarks/survival.py SCRATCH_FOLDER [--tiny]

`mine` is killed 20 times at random moments, leaving 5,000 failures. `attribute` then labels them with 10 kills,
once request by request and once in batches. Both servers inject faults, and the teacher's enforces OpenAI's contracts.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest import mock

from gpro_data.attribution.teachers import batch_api

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from gpro_data.cli.main import run
from gpro_data.remote.client import RetryPolicy
from gpro_data.reporting.queries import sql_rows
from support.chat_server import ChatServer, Response, completion, failure
from support.datasets import noise_image, write_jsonl
from support.openai_server import FILTERED, KEY, MODEL, TOO_LARGE, USAGE, WEB_PAGE, FakeOpenAI

rng = random.Random(0)

EMPTY = completion("", usage=(100, 0))
JUNK = completion("No label here.", usage=USAGE)
NO_CREDIT = failure(400, "Your credit balance is too low to access the Anthropic API.")
ONE_CANDIDATE = Response(
    [{"error": {"code": 400, "message": "Multiple candidates is not enabled for this model"}}], 400
)
NOT_BOTH = failure(400, "`temperature` and `top_p` cannot both be specified for this model. Please use only one.")


@dataclass(frozen=True)
class Size:
    failures: int
    refused: int  # Further rows, which the student's server never takes. Over 100, so that they could block a resume.
    concurrency: int
    mining_kills: int
    labelling_kills: int
    queue_requests: int


FULL = Size(5000, 150, 16, 20, 10, 700)
TINY = Size(60, 105, 2, 0, 0, 40)


class Outages:
    """Each begins after so many requests, and lasts until the command has stopped over it."""

    def __init__(self, planned):
        self.planned, self.current, self._requests = list(planned), None, itertools.count(1)

    def reply(self):
        if not self.current and self.planned and next(self._requests) >= self.planned[0][0]:
            self.current = self.planned.pop(0)[1]
        return self.current

    def end(self):
        self.current = None

    def check_all_stopped_it(self):
        assert not self.planned and not self.current, "it finished although its server was not working"


def run_once(arguments, kill, server, requests_between):
    """Kill after a random number of requests and a random moment more; every fifth time, during start-up."""
    if not kill:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as said:
            return run(arguments), said.getvalue()
    target = len(server.requests) + (rng.randint(*requests_between) if kill % 5 else 0)
    command = [sys.executable, "-m", "gpro_data", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and len(server.requests) < target:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05 if kill % 5 else 1.5))
        process.kill()
        said = process.communicate()[1]
    return process.returncode, said


def run_to_the_end(arguments, kills, server, requests_between, outages):
    """Returns how often it stopped by itself."""
    stops = 0
    while True:
        code, said = run_once(list(map(str, arguments)), kills, server, requests_between)
        assert stops < 20 and "Traceback" not in said, said
        if code == 0:
            assert not kills, f"it finished with {kills} kills to go"
            outages.check_all_stopped_it()
            return stops
        if code < 0:
            kills -= 1
        else:
            stops += 1
            outages.end()


def count(query, workspace):
    return sql_rows(query, workspace=workspace)[1][0]


def mine(scratch, size):
    noise_image(0, (28, 28)).save(scratch / "image.png")
    questions = [f"What is value {number}?" for number in range(size.failures)]
    questions += [f"What is refused value {number}?" for number in range(size.refused)]
    rows = [{"question": question, "answer": "2", "image": "image.png"} for question in questions]
    answered = Counter()
    # The last of these comes so late that the resume meets nearly all the refused rows first.
    outages = Outages([(size.failures, WEB_PAGE), (2 * size.failures, NO_CREDIT), (int(4.9 * size.failures), EMPTY)])

    def respond(request):
        if "refused" in request.text:
            return rng.choice([TOO_LARGE, failure(400, "This model's maximum context length is 99 tokens.")])
        if "top_p" in request.body:
            return NOT_BOTH
        if "n" in request.body:
            return ONE_CANDIDATE
        if broken := outages.reply():
            return broken
        answered[request.text] += 1
        return completion("\\boxed{1}")

    workspace, data = scratch / "mined", write_jsonl(scratch / "rows.jsonl", rows)
    with closing(ChatServer(respond)) as server:
        arguments = ["mine", "-w", workspace, "--model", "m", "--data", data, "--server", server.url]
        arguments += ["--concurrency", size.concurrency]
        stops = run_to_the_end(arguments, size.mining_kills, server, (100, 1500), outages)
    stored, distinct, empty = count(
        "SELECT count(*), count(DISTINCT (sample_id, rollout)), count(*) FILTER (response = '') FROM attempts",
        workspace,
    )
    (skipped,) = count("SELECT count(*) FROM skipped", workspace)
    repeated = answered.total() - 5 * size.failures
    print(
        f"mine, {size.mining_kills} kills, {stops} stops: {stored:,} attempts of {5 * size.failures:,}, "
        f"{stored - distinct} twice, {empty} empty, {skipped} rows refused, {repeated} requests repeated"
    )
    assert stored == distinct == 5 * size.failures and (empty, skipped) == (0, size.refused)
    assert repeated <= (size.mining_kills + stops) * size.concurrency
    return workspace


def attribute(mined, size, batch):
    workspace, rows = shutil.copytree(mined, mined.with_name("batch" if batch else "online")), size.failures
    passing = [failure(429, code="rate_limit_exceeded", retry_after_ms="50"), failure(503), failure(500), "drop"]
    gap = min(100, rows // 5)
    trouble = [passing[n // gap % 4] if n % gap == gap - 1 else None for n in range(rows)]
    trouble[rows // 2], trouble[rows * 7 // 10] = failure(429, type="insufficient_quota"), failure(401)
    trouble[1] = FILTERED
    endings = iter([None, "deleted", "failed", "over the limit", "expired", "partial", "cancelled", "lost"])
    fake = FakeOpenAI(faulty_one_in=20, trouble=trouble, endings=endings, queue_requests=size.queue_requests)
    outages = Outages(
        [(1, JUNK), (5, WEB_PAGE)] if batch else [(1, JUNK), (rows * 3 // 5, WEB_PAGE), (rows * 4 // 5, NO_CREDIT)]
    )

    def respond(request):
        broken = outages.reply()
        fake.reply = JUNK if broken is JUNK else None
        return fake(request) if broken in (None, JUNK) else broken

    arguments = ["attribute", "-w", workspace, "--teacher", MODEL, "--yes", "--skip-audit"]
    arguments += ["--concurrency", size.concurrency]
    with (
        closing(ChatServer(respond)) as server,
        mock.patch.dict(os.environ, OPENAI_BASE_URL=server.url, OPENAI_API_KEY=KEY),
    ):
        between = (1, 6) if batch else (100, 500)
        stops = run_to_the_end(arguments + ["--batch"] * batch, size.labelling_kills, server, between, outages)

    labels, problems = count("SELECT count(cause), count(problem) FROM labels", workspace)
    (recorded,) = count("SELECT dollars FROM spending", workspace)
    repeated = fake.billed.total() - len(fake.billed) - fake.junk
    lost = fake.deleted if batch else trouble.count("drop")
    endings = dict(Counter(each["status"] for each in fake.batches))
    print(
        f"attribute{' --batch' * batch}, {size.labelling_kills} kills, {stops} stops: {labels:,} labels + {problems} "
        f"problems, {fake.junk} junk replies, {repeated} more billed twice ({lost} replies lost by the server), "
        f"${recorded:.2f} recorded of ${fake.dollars:.2f} billed",
        json.dumps(endings) if batch else "",
    )
    assert labels + problems == rows and problems < rows / 5 and not fake.violations
    assert recorded >= fake.dollars - 1e-6 and not (batch and list(fake.endings))
    assert fake.junk <= (rows if batch and rows <= batch_api.ROWS_WITHOUT_TRIAL else 2 * (20 + size.concurrency))
    assert repeated <= lost + (0 if batch else (size.labelling_kills + stops) * size.concurrency)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a new folder")
    parser.add_argument("--tiny", action="store_true", help="every fault on a few rows, with no kills")
    options = parser.parse_args()
    scratch, size = options.scratch.resolve(), TINY if options.tiny else FULL
    scratch.mkdir(parents=True)
    with ExitStack() as stack:
        if options.tiny:  # Nothing is waited for.
            quick = RetryPolicy(first_delay=0.001, longest_delay=0.01)
            stack.enter_context(mock.patch("gpro_data.remote.client.RetryPolicy", lambda: quick))
            stack.enter_context(mock.patch.multiple(batch_api, FIRST_POLL_SECONDS=0.001, LISTING_DELAY_SECONDS=0.001))
        mined = mine(scratch, size)
        for batch in (False, True):
            attribute(mined, size, batch)


if __name__ == "__main__":
    main()
