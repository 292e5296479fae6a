import runpy
import sys
from pathlib import Path


def test_every_fault_of_the_survival_benchmark_is_survived(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["survival.py", "scratch", "--tiny"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "survival.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "300 attempts of 300, 0 twice, 0 empty, 105 rows refused" in printed and "attribute --batch" in printed
