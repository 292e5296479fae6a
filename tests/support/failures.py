"""A default workspace with any number of failures, made without a model, and labelling them by a script."""

import shutil
from contextlib import closing

import gpro_data

from .chat_server import ChatServer, completion
from .datasets import noise_image, write_jsonl


def mine_failures(tmp_path, count):
    """Each count is mined once in a test process, and copied after that."""
    folder = tmp_path.parent / f"failures-{count}"
    if not folder.exists():
        folder.mkdir()
        noise_image(0, (28, 28)).save(folder / "image.png")
        rows = [{"question": f"What is value {n}?", "answer": "2", "image": "image.png"} for n in range(count)]
        data = write_jsonl(folder / "rows.jsonl", rows)
        with closing(ChatServer(lambda request: completion("\\boxed{1}"))) as server:
            gpro_data.mine("m", data, servers=[server.url], rollouts=0, workspace=folder / "gpro-run")
    shutil.copytree(folder / "gpro-run", tmp_path / "gpro-run")


def unaudited(teacher, **options):
    """`attribute` for a scripted teacher, which could not pass an audit."""
    return gpro_data.attribute(teacher, skip_audit=True, **options)
