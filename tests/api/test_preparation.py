"""What `generate` keeps of transformers' preparation follows every change, and hides no complaint."""

import copy
import functools
import inspect
import logging
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from transformers import GenerationConfig, GenerationMixin

import specialized_decode as sd
from specialized_decode.integrations.transformers import generate, preparation
from specialized_decode.models.proof import release

from ..models import make_model
from .calls import batch_of, last_call


def models():
    """A stock one, and an accelerated one that has made a call."""
    stock, ours = make_model("qwen3"), sd.accelerate(make_model("qwen3"))
    for model in (stock, ours):
        model.generation_config.update(max_new_tokens=3, suppress_tokens=[7], eos_token_id=[5, 6])
        model.generate(**batch_of(4))
    return stock, ours


def calls_of(functions, work):
    """How often each function runs. A patch would be noticed, and change what runs."""
    codes, seen = [each.__code__ for each in functions], []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
    try:
        work()
    finally:
        sys.setprofile(None)
    return [seen.count(code) for code in codes]


@pytest.mark.parametrize("options", [{"max_new_tokens": 2}, {"generation_config": GenerationConfig(top_k=3)}])
def test_a_repeated_call_merges_no_config_and_reads_few_signatures(options):
    (stock, ours), inputs = models(), batch_of(4) | options
    slow = (GenerationMixin._prepare_generation_config, inspect._signature_from_function)
    ours.generate(**inputs)
    merges, signatures = calls_of(slow, lambda: ours.generate(**inputs))
    assert merges == 0 and signatures <= 2
    merges, signatures = calls_of(slow, lambda: stock.generate(**inputs))
    assert merges == 1 and signatures > 4


def test_an_untested_release_prepares_each_call_itself(monkeypatch):
    _, ours = models()
    monkeypatch.setattr(release, "is_tested", lambda model: False)
    (count,) = calls_of([GenerationMixin._prepare_generation_config], lambda: ours.generate(**batch_of(4)))
    assert count == 2 and last_call(ours)["path"] != "stock"


class Suppressing(GenerationConfig):
    def to_dict(self):
        return super().to_dict() | {"suppress_tokens": [*range(250)]}


def own_preparation(model, given, **options):
    config, inputs = type(model)._prepare_generation_config(model, given, **options)
    config.max_new_tokens = 1
    return config, inputs


def setting(name, value):
    return lambda model, patch: setattr(model.generation_config, name, copy.deepcopy(value))


def other_defaults(model, patch):
    defaults = GenerationConfig._get_default_generation_params() | {"repetition_penalty": 0.01}
    patch.setattr(GenerationConfig, "_get_default_generation_params", staticmethod(lambda: defaults))


def refusing(*_, **__):
    raise ValueError("refused")


CHANGES = {
    "nothing": lambda model, patch: None,
    "a number": setting("max_new_tokens", 5),
    "a list in place": lambda model, patch: model.generation_config.suppress_tokens.extend(range(8, 400)),
    "an array": setting("suppress_tokens", np.arange(400)),
    "a new entry": setting("house_rule", {"a": [1]}),
    "beams": setting("num_beams", 2),
    "an invalid value": setting("max_new_tokens", -1),
    "an old cache name": setting("cache_implementation", "hybrid"),
    "another config": lambda model, patch: setattr(
        model, "generation_config", GenerationConfig(max_length=9)
    ),
    "a subclass": lambda model, patch: setattr(model.generation_config, "__class__", Suppressing),
    "an old setting": lambda model, patch: setattr(model.config, "top_k", 3),
    "an old setting of the class": lambda model, patch: patch.setattr(
        type(model.config), "top_k", 3, raising=False
    ),
    "the search for old settings": lambda model, patch: patch.setattr(
        transformers.PreTrainedConfig, "_get_generation_parameters", lambda _: {"top_k": 3}
    ),
    "the defaults": other_defaults,
    "the instance's preparation": lambda model, patch: setattr(
        model, "_prepare_generation_config", functools.partial(own_preparation, model)
    ),
    "the mixin's preparation": lambda model, patch: patch.setattr(
        GenerationMixin, "_prepare_generation_config", refusing
    ),
    "the instance's validation": lambda model, patch: setattr(model, "_validate_model_kwargs", refusing),
}
OPTIONS = [
    {},
    {"eos_token_id": None, "max_new_tokens": 4, "repetition_penalty": 1.5},
    {"generation_config": GenerationConfig(max_new_tokens=2)},
    {"generation_config": GenerationConfig(max_new_tokens=2), "min_new_tokens": 2},
]


def outcome(model, inputs):
    try:
        return model.generate(**inputs).tolist()
    except ValueError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore:generate stays stock", "ignore:Unfeasible length")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_followed(change, monkeypatch):
    (stock, ours), inputs = models(), batch_of(4)
    for model in (stock, ours):
        CHANGES[change](model, monkeypatch)
    for options in OPTIONS:
        assert outcome(ours, inputs | options) == outcome(stock, inputs | options), options


@pytest.mark.filterwarnings("ignore:generate stays stock")
@pytest.mark.parametrize("options", [{"max_new_tokens": 0}, {"max_new_tokns": 2}], ids=str)
def test_transformers_errors_come_as_they_would(options):
    stock, ours = (outcome(model, batch_of(4) | options) for model in models())
    assert ours == stock and "max_new_tok" in stock


@pytest.mark.parametrize("options", OPTIONS)
def test_our_loop_gets_the_config_that_transformers_own_would_and_may_spoil_it(options, monkeypatch):
    def note(config):
        configs.append({name: repr(value) for name, value in vars(config).items()})
        config.suppress_tokens.append(8)

    def loop(model, ids, generation_config, **_):
        note(generation_config)

    (stock, ours), inputs, configs, run = models(), batch_of(4) | options, [], generate.Generate._run
    monkeypatch.setattr(generate.Generate, "_run", lambda self, g: (run(self, g), note(g._call.config)))
    stock.generate(**inputs, custom_generate=loop)
    for _ in range(2):
        ours.generate(**inputs)
    assert configs[0] == configs[1] == configs[2] and ours.generation_config.suppress_tokens == [7]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.5}, {"max_length": 30}, OPTIONS[3], {"use_cache": False, "cache_config": {}}],
    ids=str,
)
def test_transformers_warnings_come_as_they_would(options):
    def logged(model):
        transformers.logging.warning_once.cache_clear()
        messages, handler = set(), logging.Handler()
        handler.emit = lambda record: messages.add(record.getMessage())
        transformers.logging.add_handler(handler)
        try:
            model.generate(**batch_of(4), **options)
        finally:
            transformers.logging.remove_handler(handler)
        return messages

    stock, ours = models()
    assert logged(ours) == logged(stock) != set()


def test_the_parameters_of_a_method_are_those_that_inspect_finds():
    def plain(self, a, /, b=1, *rest, c, **more): ...

    def starred(*args, mask=None): ...

    def declared(self, *args): ...

    declared.__signature__ = inspect.signature(plain)
    wrapper = functools.wraps(plain)(lambda *args, **kwargs: None)
    methods = [types.MethodType(each, self := object()) for each in (plain, starred, declared, wrapper)]
    for method in (*methods, functools.partial(plain, self), make_model().forward, torch.nn.Identity()):
        found = inspect.signature(preparation._quick_to_inspect(method))
        assert {*found.parameters} == {*inspect.signature(method).parameters}
