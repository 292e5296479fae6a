"""The questions in a conversation, each with its reply and the images that had been shown by then."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...core.errors import RowError
from ...core.records import IMAGE_MARKER
from .cells import as_images, as_list, as_text, fold

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
# A marker, or a path in the tags of the first Qwen-VL.
_IMAGE_IN_TEXT = re.compile(rf"{IMAGE_MARKER}|<img>(.+?)</img>")
_OTHER_MEDIA = re.compile(r"<(video|audio)>")


class Exchange(NamedTuple):
    """`question` has a marker for each of `images`, or none. `reply` is empty if the conversation ends before it."""

    question: str
    images: tuple[str | bytes, ...]
    reply: str


@dataclass
class _Turn:
    """`images` has an item for each marker in `text`. None stands for the next image of the row's image column."""

    role: str
    text: str = ""
    images: list[str | bytes | None] = field(default_factory=list)

    def add_text(self, text: str) -> None:
        if media := _OTHER_MEDIA.search(text):
            raise RowError("not an image", f"the conversation has {media[1]}")
        self.images += [as_images([path])[0] if path.strip() else None for path in _IMAGE_IN_TEXT.findall(text)]
        separator = "\n" if self.text and not self.text.endswith(IMAGE_MARKER) else ""
        self.text += separator + _IMAGE_IN_TEXT.sub(IMAGE_MARKER, text)

    def add_part(self, part: Any) -> None:
        if not isinstance(part, dict):
            return self.add_text(as_text(part, "conversation"))
        kind = str(part.get("type") or ("text" if part.get("text") is not None else "image"))
        if kind.endswith("text"):
            return self.add_text(as_text(part.get("text"), "conversation"))
        if "image" not in kind:
            raise RowError("not an image", f"the conversation has a part of type {kind}")
        image = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
        self.images.append(next(iter(as_images([image])), None))
        self.text += IMAGE_MARKER
        return None


def exchanges_in(conversation: Any, listed: tuple[str | bytes, ...]) -> list[Exchange]:
    """`listed` is the content of the row's image column. The text of a system turn is left out."""
    turns = _turns(conversation)
    _fill_markers(turns, listed)
    everything = [image for turn in turns if turn.role != "assistant" for image in turn.images if image] or listed
    exchanges: list[Exchange] = []
    shown: list[str | bytes] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        own = [] if turn.role == "assistant" else [image for image in turn.images if image]
        earlier = [image for image in shown if image not in own]
        shown = earlier + own
        if turn.role == "user":
            reply = following.text if following and following.role == "assistant" else ""
            exchanges.append(Exchange(IMAGE_MARKER * len(earlier) + turn.text, tuple(shown or everything), reply))
    if not exchanges:
        raise RowError("empty question", "the conversation has no turn of the user")
    return exchanges


def _turns(conversation: Any) -> list[_Turn]:
    turns: list[_Turn] = []
    for message in as_list(conversation, "conversation"):
        if not isinstance(message, dict):
            raise RowError("unreadable conversation", "each turn needs `role` and `content`, or `from` and `value`")
        speaker = fold(message.get("role") or message.get("from"))
        if speaker not in _ROLES:
            raise RowError("unreadable conversation", f"a turn is by {speaker[:40]!r}, not by the user or assistant")
        if not turns or turns[-1].role != _ROLES[speaker]:
            turns.append(_Turn(_ROLES[speaker]))
        content = message.get("value") if message.get("content") is None else message["content"]
        for part in content if isinstance(content, list) else [content]:
            turns[-1].add_part(part)
    return turns


def _fill_markers(turns: list[_Turn], listed: tuple[str | bytes, ...]) -> None:
    """Give each bare marker its image. Where they are too few to place every image, the markers go."""
    asking = [turn for turn in turns if turn.role != "assistant"]
    bare = [turn.images.count(None) for turn in asking]
    held = sum(len(turn.images) for turn in asking) - sum(bare)
    if len(listed) == 1 and max(bare, default=0) == 1:  # Some files repeat the marker in every turn.
        listed *= sum(bare)
    if sum(bare) == len(listed):
        waiting = iter(listed)
        for turn in asking:
            turn.images = [image or next(waiting) for image in turn.images]
    elif sum(bare) > (len(listed) or held):
        raise RowError("missing image", f"{sum(bare)} {IMAGE_MARKER} markers, but {len(listed) or held} images")
    elif sum(bare):
        for turn in asking:
            turn.text = turn.text.replace(IMAGE_MARKER, "")
            turn.images = list(filter(None, turn.images))
        asking[0].images += listed
