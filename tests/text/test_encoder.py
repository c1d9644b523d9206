import random

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer, LlamaTokenizer

from specialized_decode.text import encoder

from ..models import SMOLLM2


def with_a_leading_space():
    """SentencePiece's way: only the text's first word gets one."""
    symbols = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "ab", "\n"]
    return LlamaTokenizer({each: at for at, each in enumerate(symbols)}, [("▁", "a"), ("a", "b")])


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: AutoTokenizer.from_pretrained(SMOLLM2), marks=pytest.mark.hub),
        with_a_leading_space,
    ],
)
def test_remembered_turns_give_the_tokens_of_the_whole_text_in_bounded_memory(make, monkeypatch):
    monkeypatch.setattr(encoder, "_LEAST", 2)
    monkeypatch.setattr(encoder, "_MOST", 200)
    tokenizer, draw = make(), random.Random(0)
    tokenizer.add_tokens(
        [AddedToken("<l>", lstrip=True, special=True), AddedToken("<r>", rstrip=True, special=True)]
    )
    encode, parts = (
        encoder.TurnEncoder(tokenizer),
        ["a", "b", " ", "\n", "<l>", "<r>", "<", tokenizer.eos_token],
    )
    for _ in range(500):
        text = "".join(draw.choices(parts, k=draw.randint(0, 12)))
        assert encode(text) == encode(text) == tokenizer.encode(text, add_special_tokens=False)
    assert 100 < sum(map(len, encode._known)) <= 200
