"""How quickly commands answer with 790,000 rows and 4 million attempts stored, and how large the report is.

    python benchmarks/large_workspace.py WORKSPACE

WORKSPACE is the one that benchmarks/ingest.py leaves, with 790,000 rows; this adds generated attempts and labels to it.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.curation import curriculum
from gpro_data.grading import grader_version
from gpro_data.store.database import Store
from support.chat_server import ChatServer, completion

ATTEMPTS = 4_000_000
ROLLOUTS = 5
SLOW_QUERY = "SELECT sleep_ms(20000)"

# All but the last 20,000 rows in the order of mining, each with all its rollouts and a label.
_FILL = f"""
CREATE TEMP TABLE wanted AS
SELECT input_id, sample_id, range::INTEGER AS rollout
FROM (FROM sample_index WHERE NOT held_out ORDER BY group_id OFFSET 20000), range({ROLLOUTS + 1})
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
    workspace = parser.parse_args().workspace
    arrivals = []

    def respond(request):
        arrivals.append(time.monotonic())
        time.sleep(0.2)
        return completion(*["\\boxed{1}"] * request.body.get("n", 1))

    server, store = ChatServer(respond), Store(Layout.at(workspace))
    run_id = gpro_data.mine("m", servers=[server.url], limit=1, workspace=workspace).run.run_id
    if store.rows("SELECT count(*) AS n FROM responses")[0]["n"] < ATTEMPTS:
        for tenth in range(10):
            with store.open() as database:
                database.execute(_FILL.format(run=run_id, grader=grader_version(), tenth=tenth))
    print(f"{store.rows('SELECT count(*) AS n FROM responses')[0]['n']:,} attempts stored", flush=True)

    started = time.monotonic()
    assert start("status", "-w", workspace).wait() == 0
    print(f"status: {time.monotonic() - started:.1f} s", flush=True)

    started, moments, select_rows = time.monotonic(), [], curriculum.select_rows

    def note(result=None):
        moments.append(time.monotonic() - started)
        return result

    with mock.patch.multiple(
        curriculum, select_rows=lambda *given: note(select_rows(*given)), write_curriculum=lambda *_: note()
    ):
        gpro_data.build_curriculum(30_000, workspace=workspace)
    print("30K rows selected after {:.1f} s; their text read and targets graded after {:.1f} s".format(*moments))
    started = time.monotonic()
    size = gpro_data.report(workspace=workspace).stat().st_size
    print(f"report: {time.monotonic() - started:.1f} s, {size / 1e6:.2f} MB", flush=True)

    arrivals.clear()
    started = time.monotonic()
    with start("mine", "-w", workspace, "--model", "m", "--server", server.url, "--rollouts", ROLLOUTS) as mining:
        while not arrivals and mining.poll() is None:
            time.sleep(0.01)
        print(f"a resumed mine sends its first request after {arrivals[0] - started:.1f} s", flush=True)
        for name, wait in (
            ("alone", lambda: time.sleep(15)),
            ("beside a slow sql", lambda: start("sql", "-w", workspace, SLOW_QUERY).wait()),
        ):
            first, started = len(arrivals), time.monotonic()
            assert not wait()
            during, seconds = arrivals[first:], time.monotonic() - started
            pause = max(later - earlier for earlier, later in zip(during, during[1:], strict=False))  # noqa: RUF007
            print(
                f"{name}, {seconds:.0f} s: {len(during) / seconds:.0f} requests/s, longest pause {pause:.2f} s",
                flush=True,
            )
        mining.terminate()


if __name__ == "__main__":
    main()
