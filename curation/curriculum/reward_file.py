"""An export's `reward.py`, which carries the grader inside it.

The other trainers need versions of transformers that gpro-data cannot be installed beside. The grader uses only the
standard library, so its source can travel with the rows.
"""

from collections.abc import Sequence
from importlib.resources import files
from pprint import pformat

from ...core.hashing import content_key
from ...core.records import Grader

_ROOT = __name__.partition(".")[0]

_TEMPLATE = '''"""A reward of 1 for a right answer and 0 otherwise. It needs Python 3.11 or later, and no package.

Written by gpro-data, with a copy of its grader (Apache-2.0) in SOURCES.
"""

import importlib
import importlib.util
import sys

if sys.version_info < (3, 11):
    raise RuntimeError("This reward needs Python 3.11 or later.")

# These two tell EasyR1 how to call it.
REWARD_NAME = "gpro-data"
REWARD_TYPE = "batch"

PACKAGE = "{package}"
SOURCES = {sources}


class SourceImporter:
    """Imports PACKAGE from SOURCES."""

    def find_spec(self, name, path, target=None):
        if name in SOURCES:
            return importlib.util.spec_from_loader(name, self, origin=__file__, is_package=name.count(".") < 2)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__file__ = module.__spec__.origin
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))


sys.meta_path.insert(0, SourceImporter())
compute_score = importlib.import_module(PACKAGE + ".curation.export_rewards").{function}
main = compute_score  # What EasyR1 calls when no name follows the path.
'''


def reward_file(function: str, graders: Sequence[Grader]) -> str:
    """The source of a file whose `compute_score` is this function of `export_rewards.py`."""
    root = files(_ROOT)
    sources = {"": "", ".curation": ""}
    sources[".curation.export_rewards"] = (root / "curation" / "export_rewards.py").read_text(encoding="utf-8")
    chosen = {grader.key: (grader.name, grader.source) for grader in graders}
    sources[".curation.export_rewards"] += f"\nGRADERS = {chosen!r}\n"
    for file in (root / "grading").iterdir():
        if file.name.endswith(".py"):
            sources[f".grading.{file.name[:-3]}".removesuffix(".__init__")] = file.read_text(encoding="utf-8")
    package = f"gpro_grader_{content_key(sources)[:12]}"  # Two exports in one process each keep their own.
    listed = pformat({package + name: source for name, source in sources.items()}, width=160)
    return _TEMPLATE.format(package=package, sources=listed, function=function)
