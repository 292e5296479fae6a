from types import SimpleNamespace

from gpro_data.core import console


def test_the_wait_for_the_first_result_does_not_inflate_the_time_left(monkeypatch, capsys):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(console, "LOG_EVERY_SECONDS", 0)
    with console.Progress("Mining", 32) as progress:
        for seconds, rows in ((30, 0), (60, 1), (62, 1), (80, 30)):
            now.seconds = seconds
            progress.advance(rows)
    assert capsys.readouterr().err.splitlines() == [
        "Mining: 0/32 rows, starting, 0:00:30 taken",
        "Mining: 1/32 rows, 0.0167/s, 0:01:00 taken",
        "Mining: 2/32 rows, 0.5/s, 0:01:00 left",
        "Mining: 32/32 rows, 0.4/s, 0:01:20 taken",
    ]
