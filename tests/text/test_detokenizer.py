import random

import pytest

from specialized_decode.text.detokenizer import Detokenizer

from ..chat_models import END_OF_TURN, byte_tokenizer
from ..models import word_tokenizer

TOKENIZER = byte_tokenizer()


def pieces_of(tokens, stops=(), tokenizer=TOKENIZER, **options):
    text, pieces = Detokenizer(tokenizer, stops, **options), []
    for token in tokens:
        pieces.append(text.add(token))
        if text.has_stopped:
            break
    return [*pieces, text.end()]


@pytest.mark.parametrize("seed", range(5))
def test_the_pieces_are_whole_characters_and_end_before_the_first_stop_string(seed):
    draw = random.Random(seed)
    for _ in range(200):
        whole, *stops = ("".join(draw.choices("ab é🙂", k=draw.randint(2, most))) for most in (30, 4, 4))
        ends = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
        assert "".join(pieces_of(whole.encode(), stops)) == whole[: min(ends)[1] if ends else None]


def test_bytes_that_are_no_text_come_out_as_from_the_tokenizer():
    draw = random.Random(0)
    for _ in range(300):
        tokens = draw.choices([*"a🙂é".encode(), 255, END_OF_TURN, 400], k=8)
        assert "".join(pieces_of(tokens)) == TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_a_long_run_of_such_bytes_is_not_held_back():
    for count in range(30, 80):
        pieces = pieces_of(b"\x80" * count + "🙂é".encode())
        assert "".join(pieces) == "\ufffd" * count + "🙂é" and max(map(len, pieces)) < 40


def test_only_what_may_become_a_stop_string_is_held_back():
    assert pieces_of(b"xaab", ["abc"]) == ["x", "", "a", "", "ab"]


def test_a_prompt_that_ends_within_a_character_is_not_repeated():
    assert pieces_of(b"xy", after="aé".encode()[:-1]) == ["x", "y", ""]


def test_a_continuation_begins_with_its_space():
    assert pieces_of([3, 4], tokenizer=word_tokenizer(), after=[1, 2]) == [" w3.", " w4.", ""]
