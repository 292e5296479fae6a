"""`mine --server` against a loopback server with 200 ms latency, beside a bare AsyncOpenAI loop.

    python benchmarks/served_mining.py SCRATCH_FOLDER [--rows 10000 100000]

Each row has a 47 KB image, shared by `--rows-per-image` rows. `mine` reads it from disk, and grades and stores each
reply; the bare loop sends one payload, encoded beforehand, and keeps nothing. Rates are counted at the server, from
first request to last. Memory is that of a `mine` on rows already ingested.
"""

import argparse
import asyncio
import base64
import json
import multiprocessing
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
from PIL import Image

BARE_REQUESTS = 10_000
ANSWER = "First I read the values from the chart, then I add them up. " * 10 + "So the total is \\boxed{7}."
REPLY = json.dumps(
    {"choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": ANSWER}}]}
)


def serve(listener, latency, clock):
    """`clock` holds the number of requests, and when the first came and the last was answered."""

    async def handle(reader, writer):
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                if head.startswith(b"get "):  # It has no list of models.
                    writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                    continue
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                clock[1] = clock[1] or time.time()
                await asyncio.sleep(latency)
                headers = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(REPLY)}\r\n\r\n"
                writer.write((headers + REPLY).encode())
                clock[0], clock[2] = clock[0] + 1, time.time()
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def main():
        await (await asyncio.start_server(handle, sock=listener, limit=1 << 20)).serve_forever()

    asyncio.run(main())


def rate_of(client, latency):
    """Run `client(url)` against a fresh server; return its result and the requests per second."""
    clock = multiprocessing.RawArray("d", 3)
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        server = multiprocessing.Process(target=serve, args=(listener, latency, clock))
        server.start()
        try:
            result = client(f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
        finally:
            server.kill()
    return result, clock[0] / (clock[2] - clock[1])


async def bare_loop(url, image, count, concurrency):
    data_url = "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": data_url}}, {"type": "text", "text": "What is the total?"}]
    requests = iter(range(count))
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:

        async def worker():
            for _ in requests:
                await client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])

        await asyncio.gather(*(worker() for _ in range(concurrency)))


def megabytes_used(*arguments):
    """Resident memory of one command: its peak, and its median over the last quarter of the run."""
    process = subprocess.Popen([sys.executable, "-m", "gpro_data", *map(str, arguments)], stdout=subprocess.DEVNULL)
    watched, samples = psutil.Process(process.pid), []
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        samples.append(watched.memory_info().rss / 1e6)
        time.sleep(0.25)
    if ended[1]:
        sys.exit("The command failed.")
    return ended[2].ru_maxrss / 1000, statistics.median(samples[-(len(samples) // 4 + 1) :])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--rows-per-image", type=int, default=8)
    parser.add_argument("--latency", type=float, default=0.2)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, on 16 rows")
    options = parser.parse_args()
    bare_requests = BARE_REQUESTS
    if options.tiny:
        options.rows, options.latency, bare_requests = [16], 0, 16

    options.scratch.mkdir(parents=True, exist_ok=True)
    for number in range(max(options.rows) // options.rows_per_image + 1):
        Image.frombytes("RGB", (140, 112), random.Random(number).randbytes(47_040)).save(
            options.scratch / f"{number}.png"
        )
    image = options.scratch / "0.png"
    concurrency = options.concurrency
    _, bare = rate_of(lambda url: asyncio.run(bare_loop(url, image, bare_requests, concurrency)), options.latency)
    print(f"bare loop: {bare:.0f} requests/s", flush=True)

    data, workspace = options.scratch / "rows.jsonl", options.scratch / "workspace"
    mine = ("mine", "-w", workspace, "--model", "qwen2.5-vl-7b", "--rollouts", 0, "--concurrency", concurrency)
    for rows in options.rows:
        records = (
            {"question": f"What is total {n}?", "answer": n % 9, "image": f"{n // options.rows_per_image}.png"}
            for n in range(rows)
        )
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        shutil.rmtree(workspace, ignore_errors=True)
        megabytes_used("ingest", "-w", workspace, "--data", data)
        (peak, late), rate = rate_of(lambda url: megabytes_used(*mine, "--server", url), options.latency)
        print(
            f"mine, {rows:,} rows: {rate:.0f} requests/s, {late:.0f} MB late in the run, {peak:.0f} MB at peak",
            flush=True,
        )


if __name__ == "__main__":
    main()
