"""The text of the images that are tables. It is stored like a model's replies, so no image is read twice."""

import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

from ...core.errors import RowError
from ...core.iterables import batched
from ...core.records import Picture, Question, Reply
from ...core.settings import AskSettings, ImageFit
from ...data.images.pixels import decode_image
from ...inference.runner import replies_to
from ...inference.tasks import GREEDY, Answer, Deliver, Skip, Task
from ...store.database import Store
from ...store.runs import Purpose, Run
from .experiment import StoredRepliesOnly

# Change it when ocr.py would read an image differently.
_READER = "tesseract tables 1"


def can_read_tables() -> bool:
    return find_spec("pytesseract") is not None and shutil.which("tesseract") is not None


def tables_in(store: Store, pictures: Iterable[Picture], *, read_more: bool) -> dict[Picture, str]:
    """The text is empty for an image that is no table. Without `read_more`, this gives only what is stored."""
    questions = {picture: Question("", (), pictures=(picture,)) for picture in pictures}
    if not questions:
        return {}
    # It has no settings, so all runs share what it has read.
    ask = AskSettings(prompt="", max_new_tokens=1, image_fit=ImageFit(max_pixels=1))
    run = Run(purpose=Purpose.PROBE, model="OCR", location="", identity=_READER, ask=ask)
    backend = _Tesseract if read_more else StoredRepliesOnly
    replies = replies_to(store, run, backend, list(questions.values()), "Looking for tables")
    return {picture: replies[q.input_id].text for picture, q in questions.items() if q.input_id in replies}


class _Tesseract:
    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        from .ocr import read_table

        def read(task: Task) -> Answer | Skip:
            try:
                text = read_table(decode_image(task.question.pictures[0].read()))
            except RowError as error:
                return task.skipped(error.reason, error.detail)
            return Answer(task.question, GREEDY, Reply(text, "stop", None))

        threads = min(16, os.cpu_count() or 1)
        with _one_thread_each(), ThreadPoolExecutor(threads) as pool:
            for batch in batched(tasks, 8 * threads):
                deliver(list(pool.map(read, batch)), len(batch))


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """Several Tesseracts with threads of their own all but stall. The setting must not outlast them and reach torch."""
    name = "OMP_THREAD_LIMIT"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[name]
