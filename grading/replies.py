"""Take off what a model family wraps its reply in: a train of thought, box markers or a JSON object."""

import json
import re
from contextlib import suppress

from .markup import tidy

_MAX_RESPONSE = 40_000

# Each family has its own brackets and its own word: <think>, [THINK], ◁think▷, <|begin_of_thought|>, <seed:think>.
_THOUGHT = r"(?:\w{1,12}:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|scratchpad)"
_OPEN, _CLOSE = r"[<\[◁][|｜]?", r"[|｜]?[>\]▷]"
_START_OF_THOUGHT = re.compile(rf"(?i){_OPEN}(?:(?:begin|start)[_ ▁](?:of[_ ▁])?)?{_THOUGHT}(?:_start)?{_CLOSE}")
_END_OF_THOUGHT = re.compile(
    rf"(?i){_OPEN}(?:(?:/|end[_ ▁](?:of[_ ▁])?){_THOUGHT}|{_THOUGHT}_end){_CLOSE}|<\|channel\|>final<\|message\|>"
)
_BOX_MARKER = re.compile(r"(?i)<\|(?:(begin)|end)_of_(?:box|answer)\|>")

# Models write JSON loosely, with LaTeX's backslashes or Python's quotes, and the token cap may cut it.
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_OBJECT_START = re.compile(r"""\{\s*["'][\w -]{1,40}["']\s*:""")
_STRING_OR_BRACE = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[{}]""")
_ANSWER_FIELD = re.compile(
    rf"""(?i)["'](?:(?P<final>final|最终)|short|correct)?[_ -]?(?:answer|答案)["']\s*:\s*+"""
    rf"""(?P<value>{_STRING}|\[[^\[\]]*+\]|[^"'{{}}\[,\n]++(?:,[0-9]{{3}})*+(?=[,}}\n]))"""
)


def visible_part(response: str) -> str:
    """The tidied reply, without the middle of an enormous text. Every marked answer is a box or an <answer> tag."""
    if len(response) > _MAX_RESPONSE:
        response = f"{response[: _MAX_RESPONSE // 4]}\n{response[-_MAX_RESPONSE * 3 // 4 :]}"
    response = _BOX_MARKER.sub(lambda marker: r"\boxed{" if marker[1] else "}", response)
    return tidy(_with_json_as_tags(_without_thought(response))) or tidy(response)


def _without_thought(response: str) -> str:
    *thoughts, reply = _END_OF_THOUGHT.split(response)
    if not thoughts:
        return response
    before, *rest = _START_OF_THOUGHT.split(thoughts[0], maxsplit=1)
    # Some prompts ask for the answer first, and its reasons afterwards.
    answers_first = rest and ("</answer>" in before.lower() or not tidy(reply))
    return f"{before}\n{reply}" if answers_first else reply


def _with_json_as_tags(text: str) -> str:
    """An object that has an answer field stands for that answer. Its other fields are comments."""
    parts, position = [], 0
    while start := _OBJECT_START.search(text, position):
        end = _end_of_object(text, start.start())
        fields = list(_ANSWER_FIELD.finditer(text, start.start(), end))
        if chosen := [field for field in fields if field["final"]] or fields:
            parts += [text[position : start.start()], *(f"<answer>{_unquoted(f['value'])}</answer>" for f in chosen)]
        else:
            parts.append(text[position:end])
        position = end
    return "".join([*parts, text[position:]])


def _end_of_object(text: str, start: int) -> int:
    depth = 0
    for token in _STRING_OR_BRACE.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return token.end()
    return len(text)


def _unquoted(value: str) -> str:
    if value[0] == '"':
        with suppress(ValueError):
            return str(json.loads(value, strict=False))
    return value[1:-1] if value[0] in "\"'" else re.sub(_STRING, lambda item: _unquoted(item[0]), value)
