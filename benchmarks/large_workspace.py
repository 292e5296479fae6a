"""How quickly commands answer with 790,000 rows and 4 million attempts stored, and how large the report is.

    python benchmarks/large_workspace.py WORKSPACE

WORKSPACE is the one that benchmarks/ingest.py leaves, with 790,000 rows; this adds generated attempts and labels to it.
"""

import argparse
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from gpro_data.curation.curriculum import build

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.grading import grader_version
from gpro_data.store.database import Store
from support.chat_server import ChatServer, completion, failure
from support.datasets import digit_rows, write_jsonl

ROLLOUTS = 5


class Size(NamedTuple):
    attempts: int
    unmined_rows: int
    curriculum_rows: int
    seconds_alone: float
    query_seconds: float


FULL, TINY = Size(4_000_000, 20_000, 30_000, 15, 20), Size(50, 10, 10, 0.1, 0.1)

# All rows but those left to mine, each with all its rollouts and a label.
_FILL = f"""
CREATE TEMP TABLE wanted AS
SELECT input_id, sample_id, range::INTEGER AS rollout
FROM (FROM sample_index WHERE NOT held_out ORDER BY group_id OFFSET {{unmined}}), range({ROLLOUTS + 1})
WHERE hash(sample_id) % 10 < {{tenth}} + 1 AND hash(sample_id) % 10 >= {{tenth}};
INSERT OR IGNORE INTO responses (run_id, input_id, rollout, response, finish_reason, tokens)
SELECT '{{run}}', input_id, rollout, repeat(md5(input_id || rollout), 12), 'stop', 20 + hash(input_id) % 900
FROM wanted;
INSERT OR IGNORE INTO grades
SELECT '{{run}}', sample_id, rollout, if(hash(input_id, rollout) % 4 = 0, 'correct', 'wrong'), '1', false, '{{grader}}'
FROM wanted;
INSERT OR IGNORE INTO labels (run_id, sample_id, teacher_key, teacher, cause, evidence, solution, labelled_at)
SELECT
    '{{run}}', sample_id, 'made-up', 'made-up', if(hash(input_id) % 3 = 0, 'reasoning', 'perception'),
    repeat(md5(sample_id), 4), repeat('I read the values, and add them up. ', 8) || 'The answer is 7.', now()
FROM wanted WHERE rollout = 0;
"""


def start(*arguments):
    command = [sys.executable, "-m", "gpro_data", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, in a new workspace of 40 rows")
    options = parser.parse_args()
    workspace, size, arrivals = options.workspace, TINY if options.tiny else FULL, []
    if options.tiny:
        if Layout.at(workspace).database.exists():
            parser.error("with --tiny, give a new folder")
        gpro_data.ingest(write_jsonl(workspace / "rows.jsonl", digit_rows(workspace, 40)), workspace=workspace)

    def respond(request):
        if request.method != "POST":
            return failure(404)
        arrivals.append(time.monotonic())
        time.sleep(0 if options.tiny else 0.2)
        return completion(*["\\boxed{1}"] * request.body.get("n", 1))

    server, store = ChatServer(respond), Store(Layout.at(workspace))
    run_id = gpro_data.mine("m", servers=[server.url], limit=1, workspace=workspace).run.run_id
    if store.rows("SELECT count(*) AS n FROM responses")[0]["n"] < size.attempts:
        for tenth in range(10):
            with store.open() as database:
                database.execute(
                    _FILL.format(run=run_id, grader=grader_version(), tenth=tenth, unmined=size.unmined_rows)
                )
    print(f"{store.rows('SELECT count(*) AS n FROM responses')[0]['n']:,} attempts stored", flush=True)

    started = time.monotonic()
    assert start("status", "-w", workspace).wait() == 0
    print(f"status: {time.monotonic() - started:.1f} s", flush=True)

    started, moments, select_rows = time.monotonic(), [], build.select_rows

    def note(result=None):
        moments.append(time.monotonic() - started)
        return result

    with mock.patch.multiple(
        build, select_rows=lambda *given: note(select_rows(*given)), write_curriculum=lambda *_: note()
    ):
        gpro_data.build_curriculum(size.curriculum_rows, workspace=workspace)
    selected, graded = moments
    print(f"{size.curriculum_rows:,} rows selected after {selected:.1f} s; read and graded after {graded:.1f} s")
    started = time.monotonic()
    megabytes = gpro_data.report(workspace=workspace).stat().st_size / 1e6
    print(f"report: {time.monotonic() - started:.1f} s, {megabytes:.2f} MB", flush=True)

    slow_query = f"SELECT sleep_ms({1000 * size.query_seconds:.0f})"
    arrivals.clear()
    started = time.monotonic()
    with start("mine", "-w", workspace, "--model", "m", "--server", server.url, "--rollouts", ROLLOUTS) as mining:
        while not arrivals and mining.poll() is None:
            time.sleep(0.01)
        print(f"a resumed mine sends its first request after {arrivals[0] - started:.1f} s", flush=True)
        for name, wait in (
            ("alone", lambda: time.sleep(size.seconds_alone)),
            ("beside a slow sql", lambda: start("sql", "-w", workspace, slow_query).wait()),
        ):
            first, started = len(arrivals), time.monotonic()
            assert not wait()
            during, seconds = arrivals[first:], time.monotonic() - started
            pause = max(later - earlier for earlier, later in pairwise([started, *during, started + seconds]))
            print(
                f"{name}, {seconds:.0f} s: {len(during) / seconds:.0f} requests/s, longest pause {pause:.2f} s",
                flush=True,
            )
        mining.terminate()
    server.close()


if __name__ == "__main__":
    main()
