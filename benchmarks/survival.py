"""What kill -9 and a failing service cost, on servers on loopback.

    python benchmarks/survival.py SCRATCH_FOLDER

`mine` is killed 20 times at random moments, leaving 5,000 failures. `attribute` then labels them with 10 kills,
once request by request and once in batches, against a server that enforces OpenAI's contracts and injects faults.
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
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from gpro_data.reporting.queries import sql_rows
from support.chat_server import ChatServer, completion, failure
from support.datasets import noise_image, write_jsonl
from support.openai_server import KEY, MODEL, FakeOpenAI

ROWS, CONCURRENCY = 5000, 16
rng = random.Random(0)


def run_with_kills(arguments, kills, server, requests_between, environment=None):
    """Kill after a random number of requests and a random moment more; every fifth time, during start-up."""
    command, stops = [sys.executable, "-m", "gpro_data", *map(str, arguments)], 0
    options = {"env": os.environ | (environment or {}), "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    while True:
        target = len(server.requests) + (rng.randint(*requests_between) if kills % 5 else 0)
        with subprocess.Popen(command, **options) as process:
            while kills and process.poll() is None and len(server.requests) < target:
                time.sleep(0.002)
            if kills and process.poll() is None:
                time.sleep(rng.uniform(0, 0.05 if kills % 5 else 1.5))
                process.kill()
                kills -= 1
            said = process.communicate()[1].decode()
        if process.returncode == 0:
            assert not kills, f"it finished with {kills} kills to go"
            return stops
        stops += process.returncode > 0
        assert stops < 10 and "Traceback" not in said, said


def count(query, workspace):
    return sql_rows(query, workspace=workspace)[1][0]


def mine(scratch):
    noise_image(0, (28, 28)).save(scratch / "image.png")
    rows = [{"question": f"What is value {number}?", "answer": "2", "image": "image.png"} for number in range(ROWS)]
    server = ChatServer(lambda request: completion(*["\\boxed{1}"] * request.body.get("n", 1)))
    workspace, data = scratch / "mined", write_jsonl(scratch / "rows.jsonl", rows)
    arguments = ["mine", "-w", workspace, "--model", "m", "--data", data, "--server", server.url]
    run_with_kills([*arguments, "--concurrency", CONCURRENCY], 20, server, (100, 700))
    stored, distinct = count("SELECT count(*), count(DISTINCT (sample_id, rollout)) FROM attempts", workspace)
    repeated = len(server.requests) - 2 * ROWS
    print(
        f"mine, 20 kills: {stored:,} attempts of {5 * ROWS:,}, {stored - distinct} twice, {repeated} requests repeated"
    )
    assert stored == distinct == 5 * ROWS and repeated <= 20 * CONCURRENCY
    return workspace


def attribute(mined, batch):
    workspace = shutil.copytree(mined, mined.with_name("batch" if batch else "online"))
    passing = [failure(429, code="rate_limit_exceeded", retry_after_ms="50"), failure(503), failure(500), "drop"]
    trouble = [passing[n // 100 % 4] if n % 100 == 99 else None for n in range(ROWS)]
    trouble[2500], trouble[3500] = failure(429, type="insufficient_quota"), failure(401)
    endings = itertools.chain([None, "expired", "lost", "partial", "failed", "cancelled"], itertools.repeat(None))
    fake = FakeOpenAI(faulty_one_in=20, trouble=trouble, endings=endings, queue_requests=700)
    server = ChatServer(fake)
    arguments = ["attribute", "-w", workspace, "--teacher", MODEL, "--yes", "--concurrency", CONCURRENCY]
    environment = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
    stops = run_with_kills(arguments + ["--batch"] * batch, 10, server, (1, 6) if batch else (100, 500), environment)

    labels, problems = count("SELECT count(cause), count(problem) FROM labels", workspace)
    (recorded,) = count("SELECT dollars FROM spending", workspace)
    repeated, lost = fake.billed.total() - len(fake.billed), 0 if batch else trouble.count("drop")
    endings = dict(Counter(each["status"] for each in fake.batches))
    print(
        f"attribute{' --batch' * batch}, 10 kills, {stops} stops: {labels:,} labels + {problems} problems, {repeated} "
        f"billed twice ({lost} replies dropped), ${recorded:.2f} recorded of ${fake.dollars:.2f} billed",
        json.dumps(endings) if batch else "",
    )
    assert labels + problems == ROWS and not fake.violations and recorded >= fake.dollars - 1e-6
    assert repeated <= (0 if batch else lost + 10 * CONCURRENCY)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a new folder")
    scratch = parser.parse_args().scratch.resolve()
    scratch.mkdir(parents=True)
    mined = mine(scratch)
    for batch in (False, True):
        attribute(mined, batch)


if __name__ == "__main__":
    main()
