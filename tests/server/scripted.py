"""The command line, on a model that says what its prompt has between « and », in hexadecimal.

The script is a token mask, so it goes through the real scheduler and sampler. After it, the turn ends,
unless a grammar has more to ask. A script that is "fail" breaks the device.
"""

import os
import re

import torch

from specialized_decode import limits
from specialized_decode.api.scheduler import Scheduler
from specialized_decode.cli import main
from specialized_decode.server.served import Served

from ..chat_models import END_OF_TURN, byte_tokenizer

TOKENIZER, SUBMIT = byte_tokenizer(), Scheduler._submit


def fail(tokens):
    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")].item()
    Served.probe = lambda served: setattr(served, "failure", "CUDA error: made up")
    raise RuntimeError("CUDA error: made up")


def submit(scheduler, prompt, params, grammar=None):
    def follow(tokens):
        allowed = grammar(tokens) if grammar else None
        if grammar and len(tokens) >= len(script):
            return allowed
        bit = 1 << [*script, END_OF_TURN][min(len(tokens), len(script))]
        assert not grammar or bit & int.from_bytes(allowed, "little"), "the grammar forbids the script"
        return bit.to_bytes(64, "little")

    if not (found := re.findall("«([0-9a-f]*)»", TOKENIZER.decode(prompt))):
        return SUBMIT(scheduler, prompt, params, grammar)
    script = TOKENIZER.encode(text := bytes.fromhex(found[-1]).decode())
    return SUBMIT(scheduler, prompt, params, fail if text == "fail" else follow)


limits.BODY_TIME = limits.Limit(int(os.environ.get("SCRIPTED_BODY_SECONDS", 30)), "seconds")
Scheduler._submit = submit
main()
