"""Verify steps: `Decoder.verify` and `accept`."""

import random
import signal

import pytest
import torch

import specialized_decode as sd
from specialized_decode.cache.manager import CacheManager
from specialized_decode.engine.decode import DecodeStep
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.operands import PAGE
from specialized_decode.planner.step_planning import NoPlanning
from specialized_decode.reference import gdn_verify

from ..models import CONFIGS, VOCABULARY, assert_as_transformers, make_model, random_tokens
from ..quantized import as_gptq

pytestmark = pytest.mark.filterwarnings("ignore:the step calls")


@pytest.mark.parametrize("kind", [*CONFIGS, "gptq"])
def test_any_number_of_drafts_can_be_accepted(place, kind, launches):
    model = as_gptq(make_model(**place)) if kind == "gptq" else make_model(kind, **place)
    decoder, history = sd.Decoder(model, pure=kind == "gptq"), random_tokens(58)
    decoder.prefill([slot := decoder.open()], [history])
    for count in range(5):
        logits = decoder.verify([slot], [draft := random_tokens(4)])
        assert_as_transformers(model, history + draft, logits[0])
        decoder.accept([slot], [count])
        history += draft[:count]
    assert_as_transformers(model, [*history, 5], decoder.step([slot], [5]))
    assert launches["gdn_accept"] == 4 * (
        place["device"] == "cuda" and kind in ("hybrid", "experts", "next", "gptq")
    )


@pytest.mark.parametrize("seed", range(3))
def test_sequences_verify_fork_step_and_leave_in_any_order(place, seed):
    model, draw = make_model(**place), random.Random(seed)
    decoder, held, drafts = sd.Decoder(model), {}, {}
    for _ in range(40):
        slots = draw.sample(sorted(held), draw.randint(min(1, len(held)), min(2, len(held))))
        action = (
            draw.choice(["open", "fork", "close", "step", "verify", "verify", "accept", "accept"])
            if held
            else "open"
        )
        if action == "open" and len(held) < 4:
            held[slot := decoder.open()] = random_tokens(draw.choice([0, 1, 60, 63]))
            if held[slot]:
                decoder.prefill([slot], [held[slot]])
        elif action == "fork" and len(held) < 4:
            held[decoder.fork(slots[0])] = list(held[slots[0]])
        elif action == "close":
            decoder.close(slots[0]), held.pop(slots[0]), drafts.pop(slots[0], None)
        elif action == "step":
            held[slots[0]].append(7), drafts.pop(slots[0], None)
            assert_as_transformers(model, held[slots[0]], decoder.step(slots[:1], [7]))
        elif action == "verify":
            drafts = {slot: random_tokens(draw.randint(1, 8)) for slot in slots}
            for (slot, draft), logits in zip(
                drafts.items(), decoder.verify(slots, list(drafts.values())), strict=True
            ):
                assert_as_transformers(model, held[slot] + draft, logits[: len(draft)])
                assert logits[len(draft) :].isnan().all()
        elif action == "accept" and drafts:
            slot, draft = drafts.popitem()
            decoder.accept([slot], [count := draw.randint(0, len(draft))])
            held[slot] += draft[:count]
    for slot, tokens in held.items():
        assert_as_transformers(model, [*tokens, 3], decoder.step([slot], [3]))


def test_bad_drafts_and_counts_change_nothing():
    model, tokens = make_model(), random_tokens(6)
    decoder = sd.Decoder(model, max_sequences=3, max_tokens=14)
    a, b = decoder.open(), decoder.open()
    decoder.verify([b], [[1]])
    decoder.verify([a], [tokens])
    for call, message in [
        (lambda: decoder.verify([a], [[1] * 17]), "at most 16"),
        (lambda: decoder.verify([a], [[]]), "drafts"),
        (lambda: decoder.verify([a], [[VOCABULARY]]), "outside the vocabulary"),
        (lambda: decoder.verify([a, b], [[1] * 8] * 2), "max_tokens is 14"),
        (lambda: decoder.accept([a], [7]), "a draft of 6 tokens"),
        (lambda: decoder.accept([a], [-1]), "cannot be accepted"),
        (lambda: decoder.accept([a, b], [1, 1]), "not in the latest verify"),
    ]:
        with pytest.raises(sd.Error, match=message):
            call()
    decoder.accept([a], [5])
    with pytest.raises(sd.InputError, match="has no draft"):
        decoder.accept([a], [1])
    assert_as_transformers(model, tokens, decoder.step([a], tokens[5:]))
    assert decoder.verify([], []).shape == (0, 0, VOCABULARY)


def test_what_a_verify_step_would_get_wrong_is_refused():
    hooked, rope = make_model(), {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    hooked.model.layers[0].register_forward_hook(lambda *_: None)
    for model, cause in (
        (hooked, "has hooks"),
        (make_model("llama", rope_parameters=rope), "follow the length"),
    ):
        decoder = sd.Decoder(model)
        with pytest.raises(sd.UnsupportedError, match=cause):
            decoder.verify([slot := decoder.open()], [[1, 2]])
        assert_as_transformers(model, [4], decoder.step([slot], [4]))


def test_rejected_drafts_do_not_move_a_pool_with_limits():
    decoder = sd.Decoder(make_model("llama"), max_sequences=16, max_tokens=15 * PAGE)
    slots, sequences = [decoder.open() for _ in range(16)], decoder._runner.cache
    size = sequences.epoch, sequences.nbytes
    decoder.prefill(slots, [random_tokens(PAGE - 7)] * 16)
    for slot in slots:
        decoder.verify([slot], [random_tokens(8)])
    assert (sequences.epoch, sequences.nbytes) == size


def test_verify_steps_are_few_and_share_their_trails():
    engine = ModelRunner(make_model(), NoPlanning())
    engine.tactics.counts = [1, 2, 4, 8, 16, 32, 64]
    with engine.session():
        steps = {engine.prepare(batch, width=width) for batch in range(1, 65) for width in (2, 4, 8)}
    assert sorted(step.rows for step in steps if step.width == 8) == [8, 16, 32, *range(64, 513, 64)]
    held = {
        storage.data_ptr(): storage.nbytes()
        for step in steps
        for storage in map(torch.Tensor.untyped_storage, step.pending)
    }
    assert sum(held.values()) < 2 * max(sum(part.nbytes for part in step.pending) for step in steps)


def test_an_accept_that_fails_halfway_can_be_made_again(monkeypatch):
    def first_layer_only(states, pending, accepted):
        whole(states[:1], [part[:1] for part in pending], accepted)
        raise MemoryError

    model, tokens, whole = make_model(), random_tokens(9), gdn_verify.gdn_accept
    decoder, calls = sd.Decoder(model), [whole, first_layer_only]
    monkeypatch.setattr(gdn_verify, "gdn_accept", lambda *args: calls.pop()(*args))
    decoder.prefill([slot := decoder.open()], [tokens[:4]])
    decoder.verify([slot], [tokens[4:8]])
    with pytest.raises(MemoryError):
        decoder.accept([slot], [4])
    decoder.accept([slot], [4])
    assert_as_transformers(model, tokens, decoder.step([slot], tokens[8:]))


@pytest.mark.parametrize("call", ["step", "accept"])
def test_ctrl_c_waits_until_a_launch_is_recorded(place, call, monkeypatch):
    model, tokens = make_model(**place), random_tokens(6)
    decoder = sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [tokens[:3]])
    decoder.step([slot], tokens[3:4])
    decoder.verify([slot], [tokens[4:5]])
    owner, name = (DecodeStep, "run") if call == "step" else (CacheManager, "accept")
    launch = getattr(owner, name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DecodeStep, "captured", True)  # as on a GPU, where nothing is saved to go back to
        patch.setattr(owner, name, lambda *args: (launch(*args), signal.raise_signal(signal.SIGINT))[0])
        getattr(decoder, call)([slot], tokens[4:5] if call == "step" else [1])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_as_transformers(model, tokens, decoder.step([slot], tokens[5:]))
