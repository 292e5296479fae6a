from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from gpro_data.serving.text_stream import TextStream
from support.tiny_models import byte_tokenizer

TOKENIZER = byte_tokenizer()
TEXT = st.text("ab \né😀", max_size=12)


def streamed(tokens, stops=()):
    stream = TextStream(TOKENIZER, stops)
    return [*(stream.add([token]) for token in tokens), stream.finish()], stream


@given(TEXT, st.lists(st.text("ab \né😀", min_size=1, max_size=3), max_size=3))
def test_the_pieces_add_up_to_the_text_before_the_first_stop_string_to_be_written(text, stops):
    pieces, stream = streamed(TOKENIZER.encode(text), stops)
    written = (text.lstrip()[:end] for end in range(len(text) + 1))
    stopped = next((each for each in written if any(stop in each for stop in stops)), None)
    expected = text.strip() if stopped is None else stopped[: min(stopped.index(s) for s in stops if s in stopped)]
    assert ("".join(pieces), stream.stopped) == (expected, stopped is not None)


@given(st.lists(st.integers(0, 262), max_size=12))
def test_any_bytes_come_to_what_they_are_when_decoded_at_once(tokens):
    assert "".join(streamed(tokens)[0]) == TOKENIZER.decode(tokens, skip_special_tokens=True).strip()


def test_text_comes_as_soon_as_it_is_certain():
    pieces, stream = streamed(TOKENIZER.encode("aé EN ENDx"), ["END"])
    assert pieces == ["a", "", "é", "", "", "", " EN", "", "", " ", "", ""] and len(stream.tokens) == 10


def test_a_stray_byte_after_a_character_does_not_end_a_stream_with_byte_fallback():
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}, []))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=tokenizer), ())
    assert stream.add([256, *"é".encode(), 0xFF, 256, 256]) + stream.finish() == "aé\ufffdaa"
