"""What the tests of `generate` share."""

import torch

import specialized_decode as sd

from ..models import random_tokens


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
