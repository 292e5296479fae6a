import re
import tomllib
from pathlib import Path

import gpro_data
from gpro_data.training.config import TrainConfig

ROOT = Path(__file__).parent.parent


def test_the_documented_training_settings_are_the_defaults():
    block = re.search(r"```toml\n(.*?)```", (ROOT / "docs/training.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    documented = TrainConfig.model_validate(tomllib.loads(block))
    assert documented == TrainConfig()


def test_the_documented_views_have_their_columns(mined):
    table = (ROOT / "docs/storage.md").read_text(encoding="utf-8").partition("| View |")[2].partition("\n\n")[0]
    views = re.findall(r"^\| `(\w+)` \| (`.*)\|$", table, re.MULTILINE)
    assert len(views) >= 5
    for view, columns in views:
        named = re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", columns))
        assert set(named) <= set(gpro_data.sql(f"FROM {view} LIMIT 0").columns)


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / to for page in pages for to in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert links and [link for link in links if not link.exists()] == []


def test_the_command_reference_is_up_to_date():
    from gpro_data.cli.reference import command_reference

    assert (ROOT / "docs/commands.md").read_text(encoding="utf-8") == command_reference() + "\n"
