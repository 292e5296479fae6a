"""Find where a response says that it is giving its answer: a box, a tag or a phrase."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from .markup import plain
from .sentences import HEDGE, MAX_PASSAGE, SENTENCE_END, is_bare

_MAX_STATEMENTS = 24
_BOX = re.compile(r"\\(?:boxed|fbox)\b ?|(?<![a-z\\])boxed(?=\{)")
_BRACE = re.compile(r"(?<!\\)[{}]")
_UNBRACED = re.compile(r"[^\s$]+")
_TAG = re.compile(r"<(answer|final_answer|conclusion)>", re.IGNORECASE)
_PHRASE = re.compile(
    r"""(?: \b(?:answer|(?:correct|right|best|closest|final)\ (?:option|choice|letter)(?:\ letter)?)s?
            (?:\ (?:to|for|from|among|here|in|with|based|that)\b[^.:\n]{0,80}?)?
          | \bfinal\ (?:value|result|list)
        )
        [*"']{0,3}\ ?(?: (?:is|are|(?:would|should|must|will|seems\ to|appears\ to)\ be)\b | (?=[:=]) )
      | ^[#* ]{0,8}(?:final\ )?answer[* ]{0,4}$
      | ^\#{4}\ (?=[-$]?[0-9][0-9,.]*$)
      | \bI(?:\ would|\ will|'d|'ll)?\ (?:choose|pick|select|go\ with)\b
      | 答案(?:应该|应)?(?:是|为|选|(?=[:】])) | 正确的?选项(?:是|为) | (?:故|所以|因此|应)选择? | 答(?=:)""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_LEAD_IN = re.compile(r"(?:[\s:=】]|\*\*+|(?:therefore|thus|then|as follows)\b,?|\\\[|\$\$){0,40}", re.IGNORECASE)
_COMMENT = re.compile(
    r"(?i)(?:in)?correct\b.|(?:based|consistent|reasonable|helpful|obtained|derived|found|rounded|given)\b"
    r"|\W*(?:the question|your answer|let's|let me|to (?:find|determine|solve))\b"
)
_NOT_THE_ANSWER = re.compile(r"(?i)\b(?:wrong|incorrect|other|possible|if the|whether the) $")
_OTHER_CHOICES = re.compile(r"(?i)answer (?:options|choices)")
_DECORATION = r"(?:[\s$*.,;:()/&。]|\\[()\[\],;]|\\q?quad|\\text\{|\})"
_ONLY_JOINS = re.compile(rf"(?i)(?:{_DECORATION}|\b(?:and|the|final|it|is|also|[a-z] ?=)|和|{HEDGE})*+")
_ALTERNATIVE_AFTER = re.compile(
    rf"(?i){_DECORATION}{{0,12}}+(?:[a-z]+{_DECORATION}{{1,4}}+)?"
    rf"(?:but )?(?:it )?(?:{HEDGE})"
)
_ALTERNATIVE_BEFORE = re.compile(
    rf"(?i)(\$[^$]+\$|\\\(.+\\\)|(?<!\S)[^\s,]+(?: [a-z]+)?)"
    rf"[ ,]{{0,3}}(?:\bor|或者?)(?: maybe)?{_DECORATION}{{0,8}}$"
)
_REPEATS = re.compile(rf"(?i)(?:{_DECORATION}|#|\b(?:so|thus|therefore|hence|the|final|answer|is)\b)*+")
_STEP = re.compile(r"[0-9]+\. [^0-9]")
_REJECTED = re.compile(rf"(?i)(?:\bnot|n't|rather than|instead of){_DECORATION}{{1,8}}$")


class Form(Enum):
    BOX = auto()
    TAG = auto()
    PHRASE = auto()


@dataclass(frozen=True, slots=True)
class Statement:
    text: str
    form: Form
    start: int
    end: int
    complete: bool  # its end is visible, so a token cap did not cut it


def find_statements(response: str, *, complete_only: bool) -> list[list[Statement]]:
    """Groups of statements, last first. Those in one group stand side by side and make one answer."""
    boxes = _boxes(response)
    others = [
        statement
        for statement in (*_tags(response), *_phrases(response))
        if not any(statement.start <= box.start < statement.end for box in boxes)
    ]
    groups: list[list[Statement]] = []
    for statement in sorted(boxes + others, key=lambda statement: statement.start):
        if not statement.text.strip(" \n.*$") or (complete_only and not statement.complete):
            continue
        if groups and statement.end <= groups[-1][-1].end and groups[-1][-1].form is Form.TAG:
            continue  # a tag's content is searched when the tag is read
        if groups and _ONLY_JOINS.fullmatch(response[groups[-1][-1].end : statement.start]):
            groups[-1].append(statement)
        else:
            groups.append([statement])
    return groups[::-1]


def begins_another_answer(rest: str) -> bool:
    """Whether the text after the last answer goes on, and then opens a box or tag that it never fills."""
    opened = [statement.start for statement in (*_boxes(rest), *_tags(rest)) if not statement.complete]
    return bool(opened) and not _REPEATS.fullmatch(rest, 0, min(opened))


def alternatives(response: str, group: list[Statement]) -> list[str]:
    """What the response offers beside a group of statements, as in "\\boxed{3} or 4"."""
    found = []
    if after := _ALTERNATIVE_AFTER.match(response, group[-1].end):
        found.append(response[after.end() : _sentence_end(response, after.end())[0]])
    if group[-1].form is Form.PHRASE and (rest := response[group[-1].end :].lstrip()):
        follower = rest[: _sentence_end(rest, 0)[0]]
        if is_bare(follower) and _kind(follower) == _kind(group[-1].text) and not _STEP.match(rest):
            found.append(follower)  # a column of answers under "Answer:"
    if before := _ALTERNATIVE_BEFORE.search(_text_before(response, group[0].start)):
        found.append(before[1])
    return found


def _kind(text: str) -> str:
    """The outline of a text, the same for "3 cm" and "12 cm" or for "Oak" and "Elm"."""
    return re.sub("[a-z]+", "a", re.sub("[A-Z]", "A", re.sub("[0-9.]+", "0", plain(text))))


def _text_before(response: str, position: int) -> str:
    return response[max(0, position - 40) : position]


def _boxes(response: str) -> list[Statement]:
    found: list[Statement] = []
    for box in list(_BOX.finditer(response))[-_MAX_STATEMENTS:]:
        start = box.end()
        if (found and start < found[-1].end) or _REJECTED.search(_text_before(response, box.start())):
            continue
        if response.startswith("{", start):
            close = _closing_brace(response, start)
            end = close or _sentence_end(response, start)[0]
            found.append(Statement(response[start + 1 : end], Form.BOX, box.start(), end + 1, bool(close)))
        elif word := _UNBRACED.match(response, start, start + MAX_PASSAGE):
            found.append(Statement(word[0], Form.BOX, box.start(), word.end(), word.end() < len(response)))
    return found


def _closing_brace(response: str, opening: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(response, opening, opening + MAX_PASSAGE):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return None


def _tags(response: str) -> list[Statement]:
    found = []
    for tag in list(_TAG.finditer(response))[-_MAX_STATEMENTS:]:
        close = re.compile(f"</{tag[1]}>", re.IGNORECASE).search(response, tag.end())
        text_end, end = close.span() if close else (len(response), len(response))
        if not _TAG.search(response, tag.end(), text_end):
            found.append(Statement(response[tag.end() : text_end], Form.TAG, tag.start(), end, bool(close)))
    return found


def _phrases(response: str) -> list[Statement]:
    found = []
    for phrase in list(_PHRASE.finditer(response))[-_MAX_STATEMENTS:]:
        if _NOT_THE_ANSWER.search(_text_before(response, phrase.start())) or _OTHER_CHOICES.match(phrase[0]):
            continue
        lead_in = _LEAD_IN.match(response, phrase.end())
        start = lead_in.end() if lead_in else phrase.end()
        end, complete = _sentence_end(response, start)
        if not _COMMENT.match(response, start, end):
            found.append(Statement(response[start:end], Form.PHRASE, phrase.start(), end, complete))
    return found


def _sentence_end(response: str, start: int) -> tuple[int, bool]:
    """Where the sentence ends, and whether that end is marked."""
    limit = min(len(response), start + MAX_PASSAGE)
    end = SENTENCE_END.search(response, start, limit)
    return (end.end(), True) if end else (limit, False)
