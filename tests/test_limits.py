import json
import re
from pathlib import Path

import pytest
from transformers import CONFIG_MAPPING

import specialized_decode as sd
from specialized_decode import limits
from specialized_decode.tactics import MAX_TOKENS
from specialized_decode.tools.config_sizes import check_sizes

from . import capped, oversized
from .models import CONFIGS
from .planner.plans import make_up


@pytest.fixture(scope="module")
def raised(tmp_path_factory):
    finished = capped.python("-m", "tests.oversized", tmp_path_factory.mktemp("configs"))
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.parametrize("name", oversized.CALLS)
def test_an_oversized_call_is_refused_with_its_limit(raised, name):
    is_ours, message = raised[name]
    assert is_ours and "the limit" in message


def test_a_size_at_its_limit_is_taken():
    layers = limits.LAYERS.most
    assert (
        sd.roofline(CONFIGS["llama"] | {"num_hidden_layers": layers}).to_dict()["total"]["layers"] == layers
    )
    with pytest.raises(
        sd.InputError, match=r"num_hidden_layers is too large \(2,049\): the limit is 2,048 layers"
    ):
        sd.roofline(CONFIGS["llama"] | {"num_hidden_layers": layers + 1})


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma3n", "gpt_neo", "llama4", "deepseek_v3", "qwen3_5_moe", "nemotron_h"]
)
def test_real_configs_are_well_within_the_limits(family):
    def times_four(value):
        if isinstance(value, dict):
            return {key: times_four(item) for key, item in value.items()}
        return 4 * value if type(value) is int else value

    fields = CONFIG_MAPPING[family]().to_dict() | {"label2id": {"layer": 21_000}, "num_parameters": 10**12}
    check_sizes(times_four(fields))
    with pytest.raises(sd.InputError, match="the limit is"):
        check_sizes(fields | {"num_labels": 10**7})


def test_a_plan_holds_the_counts_that_tactics_take_and_no_more(tmp_path):
    make_up(tokens=MAX_TOKENS).save(path := tmp_path / "plan.json")
    assert sd.Plan.load(path).tokens == (MAX_TOKENS,)
    make_up(tokens=MAX_TOKENS + 1).save(path)
    with pytest.raises(sd.PlanError, match="the limit is 64 tokens"):
        sd.Plan.load(path)


def test_the_docs_list_each_limit_once():
    page = (Path(__file__).parent.parent / "docs" / "limits.md").read_text()
    listed = re.findall(r"\| ([\d,]+(?: MiB)?)[^|]*\|$", page, re.MULTILINE)
    stated = [
        re.match(r"[\d,]+( MiB)?", str(each))[0]
        for each in vars(limits).values()
        if isinstance(each, limits.Limit)
    ]
    assert sorted(listed) == sorted(stated)
