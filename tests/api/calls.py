"""What the tests of `generate` share."""

import torch
from transformers import LogitsProcessorList, StoppingCriteria

import specialized_decode as sd

from ..models import make_model, random_tokens
from ..tensors import error


def batch_of(*lengths, device="cpu"):
    width = max(lengths)
    ids = torch.tensor([[0] * (width - length) + random_tokens(length) for length in lengths], device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def last_call(model):
    return sd.report(model).to_dict()["calls"][-1]


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


class Changing(Collector, StoppingCriteria):
    """A processor, a criterion or a streamer that changes the model once it has seen so many new tokens."""

    def __init__(self, change, after):
        super().__init__()
        self.change, self.left = change, after

    def tick(self):
        self.left -= 1
        if not self.left:
            self.change()

    def process(self, ids, scores):
        self.tick()
        return scores

    def __call__(self, ids, scores):
        self.tick()
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    def put(self, tokens):
        """The first call is the prompt's.

        It uses no tensor, which on a CPU would keep steps from being queued.
        """
        self.seen.append(tokens)
        if len(self.seen) > 1:
            self.tick()
        elif not self.left:
            self.change()


class Pair:
    """A model, and its accelerated twin. In FP32 their tokens are equal; in BF16 a near-tie may part them."""

    def __init__(self, place, kind="hybrid", change=lambda model: model, pure=False, **fields):
        self.stock, self.device = change(make_model(kind, **place, **fields)), place["device"]
        self.ours = sd.accelerate(change(make_model(kind, **place, **fields)), pure=pure)
        self.tolerance = 0.3 if self.device == "cuda" else 1e-4

    def check(self, on_host=False, **options):
        """Makes transformers take our tokens, and checks that each was its own choice or as good as."""
        output = self.ours.generate(**options)
        call, tokens = last_call(self.ours), getattr(output, "sequences", output)
        assert call["path"] != "stock" and ("chosen on the CPU" in (call["reason"] or "")) == on_host
        self.replay(tokens, **{name: value for name, value in options.items() if name != "past_key_values"})
        return output

    def replay(self, tokens, **options):
        def follow(ids, scores):
            wanted, pad = tokens[:, ids.shape[1], None], options.get("pad_token_id")
            behind = scores.max(1).values - scores.gather(1, wanted)[:, 0]
            assert ((behind <= self.tolerance) | (wanted[:, 0] == (-1 if pad is None else pad))).all()
            return scores.scatter(1, wanted, 1e4)

        processors = LogitsProcessorList([*options.pop("logits_processor", ()), follow])
        output = self.stock.generate(**options, logits_processor=processors)
        assert torch.equal(getattr(output, "sequences", output), tokens)
        return output


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same_cache(ours, theirs, mask, tolerance):
    assert ours.get_seq_length() == theirs.get_seq_length()
    kept = torch.nn.functional.pad(mask, (0, int(ours.get_seq_length()) - mask.shape[1]), value=1).bool()
    for mine, stock in zip(ours.layers, theirs.layers, strict=True):
        if hasattr(mine, "recurrent_states"):
            pairs = [
                (mine.recurrent_states[0], stock.recurrent_states[0]),
                (mine.conv_states[0], stock.conv_states[0]),
            ]
            assert getattr(mine, "cumulative_length_linear", 0) == getattr(
                stock, "cumulative_length_linear", 0
            )
        else:
            last = kept[:, -stock.keys.shape[2] :]  # a sliding layer has dropped the others
            pairs = [
                (getattr(mine, name).transpose(1, 2)[last], getattr(stock, name).transpose(1, 2)[last])
                for name in ("keys", "values")
            ]
        assert all(
            a.dtype == b.dtype and a.shape == b.shape and error(a, b) < tolerance / 3 for a, b in pairs
        )
