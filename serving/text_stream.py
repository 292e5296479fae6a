"""A response's text as it is written."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerFast

from ..models.backbone.tokenizer import PieceDecoder


class TextStream:
    """Gives out text once it is certain. Part of a character, the possible start of a stop string, and white space
    that may be the response's last are held back."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer.backend_tokenizer, stops
        self._decoder = PieceDecoder(tokenizer)
        self._decoded = self._held = ""
        self.tokens: list[int] = []
        self.stopped = False  # At a stop string, which is left out.

    def add(self, tokens: Sequence[int]) -> str:
        """Tokens after a stop string are not taken."""
        certain = ""
        for token in tokens:
            if not self.stopped:
                self.tokens.append(token)
                certain += self._take(self._decoder.piece(token))
        return certain

    def finish(self) -> str:
        """What was held back. Bytes that never became a character are U+FFFD, as when decoded all at once."""
        if self.stopped:
            return ""
        whole = self._tokenizer.decode(self.tokens, skip_special_tokens=True).lstrip()
        certain = self._take(whole[len(self._decoded) :] if whole.startswith(self._decoded) else "")
        return certain + self._held.rstrip()

    def _take(self, piece: str) -> str:
        piece = piece if self._decoded else piece.lstrip()
        self._decoded += piece
        text = self._held + piece
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(places)]
        starts = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in self._stops))
        certain = text[: next(starts, len(text))].rstrip()
        self._held = text[len(certain) :]
        return certain
