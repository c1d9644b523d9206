"""Padded batches: with a mask they give what the bare ids do, and without one they are refused."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import specialized_decode as sd

from ..models import make_model, word_tokenizer

LABELS, QUERY = [3, 8, 90], [11, 12, 13]
ROWS = [[21, 22, 23, 24], [31], [41, 42, 43]]
STOP = 9


def padded(rows=ROWS, side="right", form="pt", pad=0, **options):
    tokenizer = word_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = f"w{pad}.", side
    texts = [" ".join(f"w{token}." for token in row) for row in rows]
    return tokenizer(texts, **{"padding": True, "return_tensors": form} | options)


def with_slots(method, *more):
    def call(model, batch):
        decoder = sd.Decoder(model)
        return getattr(decoder, method)([decoder.open() for _ in ROWS], batch, *more)

    return call


def from_a_slot(model, batch):
    decoder = sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [QUERY])
    return decoder.score([slot], [batch], LABELS)


CALLS = {
    "items": lambda model, batch: sd.score(model, QUERY, batch, LABELS),
    "queries": lambda model, batch: sd.score(model, batch, [[[5], [6, 7]]] * 3, LABELS),
    "lists of items": lambda model, batch: sd.score(model, [QUERY, [4]], [batch, batch], LABELS),
    "loglikelihood": lambda model, batch: sd.loglikelihood(model, QUERY, batch),
    "prefill": with_slots("prefill"),
    "verify": with_slots("verify"),
    "from a slot": from_a_slot,
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_side = pytest.mark.parametrize("side", ["left", "right"])
each_form = pytest.mark.parametrize("form", ["pt", "np", None])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def model():
    return make_model("llama", eos_token_id=STOP)


@each_call
@each_side
@each_form
def test_a_mask_removes_the_padding(model, call, side, form):
    assert_same(call(model, padded(side=side, form=form)), call(model, ROWS))


@each_call
@each_side
@each_form
@pytest.mark.parametrize("pad", [0, STOP])
def test_padding_without_a_mask_is_refused(model, call, side, form, pad):
    batch = padded(side=side, form=form, pad=pad)
    for bare in (batch["input_ids"], {"input_ids": batch["input_ids"]}):
        with pytest.raises(sd.InputError, match="padding"):
            call(model, bare)


def test_one_tokenized_query_goes_with_a_batch_of_items(model):
    expected, query = (
        sd.score(model, QUERY, ROWS, LABELS),
        padded([QUERY], padding="max_length", max_length=8),
    )
    each_alone = [{name: values[row] for name, values in padded().items()} for row in range(3)]
    assert_same(sd.score(model, query, padded(), LABELS), expected)
    assert_same(sd.score(model, query, each_alone, LABELS), expected)
    assert_same(sd.score(model, query, [padded()], LABELS), [expected])
    with pytest.raises(sd.InputError, match="query_ids ends with what looks like padding"):
        sd.score(model, query["input_ids"][0], ROWS, LABELS)


@pytest.mark.parametrize("pad", [0, STOP])
@pytest.mark.parametrize("options", [{}, {"padding": "max_length", "max_length": 6}])
def test_a_single_pad_token_and_padding_on_every_row_are_refused(model, pad, options):
    with pytest.raises(sd.InputError, match="padding"):
        sd.score(model, QUERY, padded([[5, 6, 7], [5, 6]], pad=pad, **options)["input_ids"], LABELS)


@each_side
@each_form
@pytest.mark.parametrize("stop", [STOP, None])
def test_a_model_that_names_no_pad_token_refuses_padding_too(side, form, stop):
    model = make_model("llama", pad_token_id=None, eos_token_id=stop)
    with pytest.raises(sd.InputError, match="padding"):
        sd.score(model, QUERY, padded(side=side, form=form, pad=STOP)["input_ids"], LABELS)


def test_the_tokenizer_beside_a_checkpoint_tells_padding_from_text(tmp_path):
    make_model("llama", pad_token_id=None).save_pretrained(tmp_path)
    (tokenizer := word_tokenizer()).add_special_tokens({"pad_token": "w77."})
    tokenizer.save_pretrained(tmp_path)
    model, digits = AutoModelForCausalLM.from_pretrained(tmp_path), [[1, 10, 10], [2, 5, 6]]
    with pytest.raises(sd.InputError, match="1 of the token 77"):
        sd.score(model, QUERY, torch.tensor([[4, 5, 77], [2, 5, 6]]), LABELS)
    assert sd.score(model, QUERY, torch.tensor(digits), LABELS).shape == (2, 3)


@pytest.mark.parametrize(
    "items",
    [
        torch.tensor([[5, 6, 7], [8, 10, 11]]),
        torch.tensor([[5, 6, STOP], [8, 10, STOP]]),
        torch.tensor([[STOP, 6, 7], [STOP, 10, 11]]),
        torch.tensor([[5, STOP, 7], [8, 0, 11]]),
        torch.arange(12)[:, None],
        [[5, STOP], [6, 7, 8], [STOP]],
    ],
    ids=["plain", "all stop", "all start alike", "inside", "one token each", "unequal lengths"],
)
@pytest.mark.parametrize("pad", [STOP, None])
def test_unpadded_batches_are_scored_whole(items, pad):
    model = make_model("llama", pad_token_id=pad, eos_token_id=STOP)
    kept = [{"input_ids": item, "attention_mask": [1] * len(item)} for item in items]
    assert_same(sd.loglikelihood(model, [STOP], items), sd.loglikelihood(model, [STOP], kept))


def test_a_mask_of_ones_keeps_pad_tokens(model):
    ids = padded()["input_ids"]
    kept = sd.loglikelihood(
        model, QUERY, {"input_ids": ids, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
    )
    assert (kept[1:] < sd.loglikelihood(model, QUERY, ROWS)[1:] - 1).all()


def test_a_chunk_or_a_draft_may_end_in_a_stop_token(model):
    decoder, rows = sd.Decoder(model), [[5, STOP], [6, 7]]
    slots = [decoder.open(), decoder.open()]
    verified = decoder.verify(slots, torch.tensor(rows))
    torch.testing.assert_close(decoder.prefill(slots, rows), verified[:, -1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"ids": [[1]]}, "must have input_ids"),
        ({"input_ids": [[1], [2]], "attention_mask": [[1]]}, "its attention_mask has 1"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "a 0 or a 1 for each"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, -1e9]]}, "a 0 or a 1 for each"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(model, items, message):
    with pytest.raises(sd.InputError, match=message):
        sd.score(model, QUERY, items, LABELS)
