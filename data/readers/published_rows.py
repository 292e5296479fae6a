"""One record of each of the three published sources, as a row without that source's boilerplate."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from ...core.errors import RowError
from ...core.records import IMAGE_MARKER
from ...grading import grade
from ..options import split_options
from .rows import DataRow

Record = Mapping[str, Any]

_VIRL_BOILERPLATE = re.compile(
    r"""(?:/n)?Based\ on\ the\ given\ images,\ answer\ the\ following\ question\.
      | The\ (?:below|above)\ problem\ is\ with\ the\ following\ images:""",
    re.VERBOSE,
)
# A line that asks for the option's letter alone would contradict a prompt that asks for working.
_LETTER_ONLY = re.compile(
    r"^(?:Select|Answer|Please|Simply|Your answer|Provide|Respond|Reply|Give|Output|Indicate|Only|Just)\b"
    r"(?=[^\n?]*\bletter\b)(?=[^\n]*\b(?:only|directly|solely|typing)\b)(?![^\n]*\b(?:figure|image|diagram)\b)"
    r"[^\n?]{0,110}$",
    re.MULTILINE,
)
_LEADING_MARKERS = re.compile(rf"\A(?:\s*{IMAGE_MARKER})+")
_TRAILING_MARKERS = re.compile(rf"(?:\s*{IMAGE_MARKER})+\s*\Z")
# A backslash and n that do not start a LaTeX command.
_SPELT_NEWLINE = re.compile(r"(?<!\\)\\n(?![a-z]|[RL](?:ight|eft))")
_HINT = re.compile(r"\AHint: Please answer the question[^\n]*\n")
_FINAL_ANSWER = "### The final answer is:"
_MULBERRY_INSTRUCTION = re.compile(
    rf"Generate an image description based on the question\..*?{_FINAL_ANSWER}"
    r"|Based on the image, directly select the correct answer for the following question:"
    r"|First perform reasoning, then finally select the question from the choices in the following format:"
    r" Answer: xxx\."
    r"|Answer with the option's letter from the given choices directly\."
    r"|Answer the question (?:with a short answer|using a single word or phrase)\.",
    re.DOTALL,
)
_RETHINK = "I think I have made a mistake. Let me rethink it."

_VERB = re.compile(
    r"\b(?:is|are|was|were|has|have|had|do|does|did|will|would|can|should|equals|shows?|appears?|seems?|contains?"
    r"|represents?|remains?|needs?|costs?|measures?)\b"
)
_LEAD_IN = re.compile(
    r"(?i)\A(?:(?:so|thus|therefore),? )?(?:the )?(?:final |correct )?(?:answer|option)(?: is:?|:)\s*"
)
_YES_OR_NO = re.compile(r"(?i)(yes|no)[,.;!] ")
_ASKS_YES_OR_NO = re.compile(r"(?im)(?:^|[.,] )(?:is|are|was|were|do|does|did|has|have|can|will)\b[^.?]*\?")
# A rounded gold would mark the exact answer wrong, and a denial names what is not the answer.
_UNSAFE = re.compile(
    r"(?i)\b(?:approximately|about|around|roughly|nearly|almost|over|under|than|least|most|no|not|cannot|or|because)\b|n't|≈"
)
_FILLERS = frozenset({"the", "a", "an", "there", "it", "they", "this", "of", "in", "total", "be", "image", "picture"})
_MAX_WORDS = 3


def _without_label(text: str) -> str:
    return text.strip().removeprefix("Question:").strip()


def _names(images: str | list[str]) -> tuple[str, ...]:
    return (images,) if isinstance(images, str) else tuple(name.strip() for name in images)


def _turns(messages: list[Record], text: str) -> tuple[str, str]:
    if len(messages) != 2:
        raise RowError("unexpected layout", f"{len(messages)} turns, where a question and an answer are expected")
    return messages[0][text], messages[1][text]


def virl39k_row(record: Record) -> DataRow:
    images = _names(record["image"])
    text = record["question"]
    if _SPELT_NEWLINE.search(text):  # These rows were escaped once too often, backslashes and all.
        text = re.sub(r"\\\\(?=\S)", r"\\", _SPELT_NEWLINE.sub("\n", text))
    text = _VIRL_BOILERPLATE.sub("", text)
    # Images go first unless markers place them inside the text.
    outer = _TRAILING_MARKERS.sub("", _LEADING_MARKERS.sub("", text))
    if IMAGE_MARKER not in outer or text.count(IMAGE_MARKER) != len(images):
        text = outer.replace(IMAGE_MARKER, "")
    gold = record["answer"].strip()
    if gold.startswith("\\boxed{") and gold.endswith("}"):
        gold = gold[len("\\boxed{") : -1].strip()
    text = _LETTER_ONLY.sub("", text.strip()).strip() or text
    question, choices = split_options(_without_label(text), gold)
    qid, source = record["qid"], record["source"]
    return DataRow(
        question,
        (gold,) if gold else (),
        # DeepScaleR is text-only maths, published with a blank stand-in image.
        images=() if source == "DeepScaleR" else images,
        choices=choices,
        id=qid,
        category=record["category"],
        twin="virl39k " + qid.replace("Converted-", "-", 1),
    )


def mathv360k_row(record: Record) -> DataRow:
    asked, answered = _turns(record["conversations"], "value")
    gold = answered.strip().removeprefix("The answer is").strip()
    text = _without_label(_HINT.sub("", asked.replace(IMAGE_MARKER, "").strip()))
    stem, heading, listed = text.rpartition("\nChoices:\n")
    _, choices = split_options(heading + listed, gold) if heading else ("", ())
    return DataRow(
        stem.strip() if choices else text,
        (gold,) if gold else (),
        images=_names(record["image"]),
        choices=choices,
        id=None if record.get("id") is None else str(record["id"]),
        category=record["image"].partition("/")[0],
    )


def mulberry_row(record: Record) -> DataRow:
    asked, answered = _turns(record["messages"], "content")
    working, marker, gold = answered.rpartition(_FINAL_ANSWER)
    if not marker:
        raise RowError("empty answer", f"no line {_FINAL_ANSWER!r}")
    gold = gold.strip()
    question, choices = split_options(
        _without_label(_MULBERRY_INSTRUCTION.sub("", asked.replace(IMAGE_MARKER, ""))), gold
    )
    images = tuple(name.removeprefix("mulberry_images/") for name in _names(record["images"]))
    if any(name.startswith("mathvision/") for name in images):  # MathVision has only test splits.
        raise RowError("benchmark leak", f"mathvision item {images[0]}")
    gold = _mulberry_gold(gold, question, choices)
    return DataRow(
        question,
        (gold,) if gold else (),
        images=images,
        choices=choices,
        category=images[0].partition("/")[0] if images else None,
        solution=f"{_without_wrong_steps(working).strip()}\n\n{_FINAL_ANSWER}\n{gold}",
    )


def _mulberry_gold(gold: str, question: str, choices: tuple[str, ...]) -> str:
    """The gold is a model's own last words, such as `B: 45`, `58°.` or a whole sentence."""
    gold = re.sub(r"\A\*\*(.*)\*\*\Z", r"\1", gold.removesuffix(".").strip()).removesuffix(".")
    label = re.match(r"\(?([A-Z])(?:[.:)]\s|\)?\Z)", gold)
    return label[1] if label and choices else short_gold(gold, question, choices)


def _without_wrong_steps(working: str) -> str:
    """A reflection row holds a deliberately wrong section, then an admission, then the right sections."""
    *mistaken, rest = working.split(_RETHINK)
    return "".join(part.rpartition("###")[0] for part in mistaken) + rest.lstrip()


def short_gold(gold: str, question: str, choices: Sequence[str]) -> str:
    """A short gold as it is. A sentence is cut to what it adds to the question, or else rejects its row."""
    gold = _LEAD_IN.sub("", gold)
    if gold.casefold() in (choice.removesuffix(".").casefold() for choice in choices):
        return gold
    if verdict := _YES_OR_NO.match(gold):
        return verdict[1]
    words, asked = gold.split(), {_folded(word) for word in question.split()}
    repeated = sum(word.isalpha() and len(word) > 2 and word in asked for word in map(_folded, words))
    if len(words) < 3 or not (_VERB.search(gold) or (repeated >= 2 and len(words) > _MAX_WORDS)):
        return gold
    if choices:
        letters = ascii_uppercase[: len(choices)]
        picked = [letter for letter in letters if grade(gold, letter, choices=choices, question=question).correct]
        if len(picked) == 1:
            return picked[0]
    elif not _ASKS_YES_OR_NO.search(question):
        # A number stays even if the question has it too: it may well be the answer.
        known = {word for word in asked if not re.search(r"\d", word)} | _FILLERS
        # With the subject repeated, numbers and all, the answer is what follows the verb.
        subject, *rest = _VERB.split(gold, maxsplit=1)
        if rest and set(map(_folded, subject.split())) <= asked | _FILLERS:
            words = rest[0].split()
        new = [place for place, word in enumerate(words) if _folded(word) not in known and not _VERB.fullmatch(word)]
        answer = " ".join(words[new[0] : new[-1] + 1]).strip("*\"',:") if new else ""
        unsafe = {_folded(found) for found in _UNSAFE.findall(gold)} - asked
        if 0 < len(answer.split()) <= _MAX_WORDS and not (unsafe or _UNSAFE.search(answer) or _VERB.search(answer)):
            return answer
    raise RowError("uncheckable answer", f"the gold is a sentence, not a short answer: {gold[:80]}")


def _folded(word: str) -> str:
    return word.strip("*\"'.,:;?!()").casefold()
