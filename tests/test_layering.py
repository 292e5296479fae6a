import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A package may import only from those after it.
ORDER = [
    "cli",
    "pipeline",
    "reporting",
    "curation",
    "attribution",
    "training",
    "evaluation",
    "serving",
    "inference",
    "remote",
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
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.level == len(path.relative_to(ROOT).parts):
                    imported = (node.module or "").partition(".")[0]
                    upward += [(path.name, imported)] if imported not in ORDER[place + 1 :] else []
    assert upward == []


def test_every_package_and_data_file_is_shipped():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = [path.parent for package in ORDER for path in (ROOT / package).rglob("__init__.py")]
    packages = {".".join(["gpro_data", *folder.relative_to(ROOT).parts]): folder for folder in folders}
    assert set(setup["packages"]) == {"gpro_data", *packages}
    shipped = {
        path
        for name, folder in packages.items()
        for pattern in ["*.py", *setup["package-data"].get(name, [])]
        for path in folder.glob(pattern)
    }
    present = {path for package in ORDER for path in (ROOT / package).rglob("*") if "__pycache__" not in path.parts}
    assert {path for path in present if path.is_file()} == shipped
