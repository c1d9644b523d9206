"""What an engine's tests need in place of a GPU.

The projections run in the emulator, and GDN on its reference.
"""

import collections
import contextlib
import logging

import torch
from transformers import AutoConfig

from specialized_decode import jit
from specialized_decode.engine import routing
from specialized_decode.integrations.plugin import log_of
from specialized_decode.ops import eligibility
from specialized_decode.plan import Choice, Plan
from specialized_decode.planner import making, step_planning
from specialized_decode.tactics import Skinny, Stock

from .. import emulator
from ..models import CONFIGS
from ..planner.plans import ENVIRONMENT

SKINNY_UP_TO = 4


def save_config(folder):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 208,
        "head_dim": 64,
        "num_attention_heads": 4,
        "linear_num_value_heads": 4,
    }
    rope = CONFIGS["hybrid"]["rope_parameters"] | {"mrope_section": [4, 2, 2]}
    rest = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "dtype": "bfloat16",
        "max_position_embeddings": 512,
        "rope_parameters": rope,
    }
    config = AutoConfig.for_model(**CONFIGS["hybrid"] | sizes | rest | {"linear_value_head_dim": 32})
    config.full_attention_interval = 2  # SGLang reads this, not layer_types
    config.save_pretrained(folder)
    return config


def stand_in(patch, rows=8, gpu=emulator.GPU, tactic_for=None):
    """Gives the launches, by kernel and tile height.

    The planner finds `tactic_for(count)` best, or else a skinny tactic of so many `rows` for few tokens.
    """
    launches = collections.Counter()

    def launch(kernel, *args, **options):
        launches[kernel.stem, dict(kernel.constants)["kRows"]] += 1
        emulator.launch(kernel, *args, **options)

    def skinny_for_few(count):
        return Skinny(rows, 4, 2) if count <= SKINNY_UP_TO else Stock()

    def for_engine(planner, shapes, counts):
        tactics = {count: (tactic_for or skinny_for_few)(count) for count in counts}
        return Plan(ENVIRONMENT, [Choice(shape, *each, ()) for shape in shapes for each in tactics.items()])

    patch.setattr("specialized_decode.integrations.plugin.in_graph._routes", {})
    patch.setattr(eligibility, "check_device", lambda device: None)
    patch.setattr(jit, "gpu_of", lambda device: gpu)
    patch.setattr(jit, "launch", launch)
    patch.setattr(jit, "compile_all", lambda *_: None)
    patch.setattr(jit, "load", lambda *_: None)
    patch.setattr(making.Planner, "for_engine", for_engine)
    for module in (making, step_planning):
        patch.setattr(module, "environment_of", lambda device: ENVIRONMENT)
    return launches


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5)
    return model


def routed_shapes(model):
    return sorted({route.shape for module in model.modules() if (route := routing.route_of(module))}, key=str)


@contextlib.contextmanager
def logged(engine):
    lines, handler, log = [], logging.Handler(), log_of(engine)
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    log.addHandler(handler), log.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        log.removeHandler(handler)
