"""Makes calls with sizes beyond the limits, and prints what each raised. tests/test_limits.py runs it under a
cap.
"""

import itertools
import json
import sys
from pathlib import Path

import torch

import specialized_decode as sd
from specialized_decode.tools import loading

from .models import CONFIGS, make_model

HUGE = 10**12
LLAMA = CONFIGS["llama"]


def saved(fields):
    (path := Path(sys.argv[1]) / "config.json").write_text(json.dumps(fields))
    return str(path.parent)


def random_weights(fields):
    return loading.load_model(saved(fields), torch.device("cpu"), random_weights=True)


def holding_itself():
    fields = dict(LLAMA)
    fields["inner"] = fields
    return fields


def doubling():
    value = [0]
    for _ in range(28):
        value = [value, value]
    return LLAMA | {"inner": value}


def in_a_slot(model, method, *arguments):
    decoder = sd.Decoder(model)
    return getattr(decoder, method)([decoder.open()], *arguments)


CALLS = {
    "layers in a dict": lambda _: sd.roofline({"model_type": "qwen3", "num_hidden_layers": HUGE}),
    "layers in a folder": lambda _: sd.roofline(saved({"model_type": "qwen3", "num_hidden_layers": HUGE})),
    "nested layers": lambda _: sd.roofline(
        {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": HUGE}}
    ),
    "layers by another name": lambda _: random_weights({"model_type": "gpt2", "n_layer": HUGE}),
    "layers in a list": lambda _: random_weights(
        {"model_type": "gpt_neo", "attention_types": [[["global"], HUGE]]}
    ),
    "labels": lambda _: sd.roofline(LLAMA | {"num_labels": HUGE}),
    "nested labels": lambda _: sd.roofline({"model_type": "qwen3_5", "vision_config": {"num_labels": HUGE}}),
    "vocabulary": lambda _: random_weights(LLAMA | {"vocab_size": HUGE}),
    "experts": lambda _: random_weights(CONFIGS["qwen3_moe"] | {"num_experts": HUGE}),
    "features": lambda _: random_weights(LLAMA | {"intermediate_size": HUGE}),
    "heads": lambda _: random_weights(LLAMA | {"num_attention_heads": HUGE}),
    "parameters": lambda _: random_weights(LLAMA | {"hidden_size": 6 * 2**17, "intermediate_size": 2**20}),
    "a config that holds itself": lambda _: sd.roofline(holding_itself()),
    "a config of shared lists": lambda _: sd.roofline(doubling()),
    "skip patterns": lambda _: sd.roofline(
        LLAMA | {"quantization_config": {"quant_method": "fp8", "ignore": [f"*{n}" for n in range(10**5)]}}
    ),
    "a repeat in a skip pattern": lambda _: sd.roofline(
        LLAMA | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:(a{99999}){99999}"]}}
    ),
    "roofline's batch": lambda _: sd.roofline(LLAMA, batch=10**5000),
    "roofline's ranks": lambda _: sd.roofline(LLAMA, pp=10**9),
    "roofline's time": lambda _: sd.roofline(LLAMA, measured_us=10**400),
    "a plan that never ends": lambda _: sd.Plan.load("/dev/zero"),
    "planned counts": lambda model: sd.make_plan(model, tokens=itertools.repeat(1)),
    "max_tokens": lambda model: sd.Decoder(model, max_tokens=10**30),
    "max_sequences": lambda model: sd.Decoder(model, max_sequences=10**9),
    "a query": lambda model: sd.score(model, range(10**30), [[1]], [2]),
    "a query that never ends": lambda model: sd.score(model, itertools.repeat(1), [[1]], [2]),
    "an item": lambda model: sd.score(model, [1], [[1] * 400_000], [2]),
    "an item's likelihood": lambda model: sd.loglikelihood(
        model, [1], torch.ones(1, 400_000, dtype=torch.long)
    ),
    "items": lambda model: sd.score(model, [1], itertools.repeat([1]), [2]),
    "all tokens": lambda model: sd.score(model, [1], [[1] * 10**5] * 10**5, [2]),
    "all tokens of many requests": lambda model: sd.score(
        model, [[1]] * 10**4, [[[1] * 10**5] * 100] * 10**4, [2]
    ),
    "all items of many requests": lambda model: sd.score(model, [[1]] * 10**4, [[[]] * 10**6] * 10**4, [2]),
    "an expanded tensor": lambda model: sd.score(model, [1], torch.tensor(1).expand(10**6, 10**5), [2]),
    "label ids": lambda model: sd.score(model, [1], [[1]], torch.tensor(1).expand(HUGE)),
    "scores": lambda model: sd.score(model, [1], [[1]] * 10**4, [2] * 10**6),
    "a prompt": lambda model: in_a_slot(model, "prefill", [range(HUGE)]),
    "a draft": lambda model: in_a_slot(model, "verify", [range(HUGE)]),
    "an item of a slot": lambda model: in_a_slot(model, "score", [[[1] * 400_000]], [2]),
    "slots": lambda model: sd.Decoder(model).step(range(HUGE), [1]),
}

if __name__ == "__main__":
    model, raised = make_model("llama"), {}
    for name, call in CALLS.items():
        try:
            call(model)
        except Exception as error:
            raised[name] = [isinstance(error, sd.Error), str(error)]
    print(json.dumps(raised))
