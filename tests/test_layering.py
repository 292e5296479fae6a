import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A package may import only from those after it.
ORDER = [
    "cli",
    "reporting",
    "curation",
    "attribution",
    "training",
    "evaluation",
    "inference",
    "store",
    "models",
    "data",
    "grading",
    "prompts",
    "core",
]


def test_imports_point_one_way():
    upward = []
    for place, package in enumerate(ORDER):
        for path in (ROOT / package).glob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.level == 2:
                    imported = (node.module or "").partition(".")[0]
                    upward += [(path.name, imported)] if imported not in ORDER[place + 1 :] else []
    assert upward == []


def test_every_package_and_data_file_is_shipped():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert set(setup["packages"]) == {"gpro_data", *(f"gpro_data.{package}" for package in ORDER)}
    for package in ORDER:
        patterns = ["*.py", *setup["package-data"].get(f"gpro_data.{package}", [])]
        shipped = {path for pattern in patterns for path in (ROOT / package).glob(pattern)}
        present = {p for p in (ROOT / package).rglob("*") if p.is_file() and "__pycache__" not in p.parts}
        assert present == shipped
