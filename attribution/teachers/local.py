"""A teacher run on this machine."""

from collections.abc import Iterator, Sequence
from functools import partial

from ...core.hashing import content_key
from ...core.records import Picture, Question
from ...core.settings import ImageFit
from ...data.images.pixels import image_to_send
from ...inference.engine import Engine
from ...inference.tasks import Answer, Skip, Task
from ...store.runs import Purpose, Run
from ..failures import Failure, Label
from .job import Job, filtering


def label_locally(job: Job, engine: Engine) -> None:
    teacher, spec = job.teacher, engine.spec
    ask = spec.ask.model_copy(update={"prompt": "{{ question }}", "max_new_tokens": teacher.reply_tokens})
    run = Run(purpose=Purpose.TEACH, model=spec.name, location=spec.location, identity=spec.identity, ask=ask)
    waiting: dict[Question, Failure] = {}

    def tasks() -> Iterator[Task]:
        for failure in job.work.pending().rows:
            message = teacher.message(failure)
            pictures = tuple(_as_the_student_saw(picture, job.work.fit) for picture in message.pictures)
            # The engine wants a gold; this one only keeps the questions distinct.
            question = Question(message.text, (failure.question.sample_id,), pictures=pictures)
            waiting[question] = failure
            yield Task(question)

    def deliver(results: Sequence[Answer | Skip], _: int) -> None:
        labels = []
        for result in results:
            failure = waiting.pop(result.question)
            if isinstance(result, Skip):
                if result.is_temporary:  # The row stays pending.
                    continue
                label = Label(problem=result.reason, evidence=result.detail)
            else:
                label = teacher.label_from_text(result.reply.text, result.reply.truncated, failure)
            labels.append((failure.question.sample_id, label))
        if passed := label_filter.take(labels):
            job.keep(passed)
        label_filter.check()

    with filtering(job) as label_filter:
        engine.start().work(run, tasks(), deliver)


def _as_the_student_saw(picture: Picture, fit: ImageFit) -> Picture:
    return Picture(content_key(picture.digest, fit.model_dump()), partial(_prepared_bytes, picture, fit))


def _prepared_bytes(picture: Picture, fit: ImageFit) -> bytes:
    return image_to_send(picture, fit)[1]
