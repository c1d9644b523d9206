"""A whole vLLM on a GPU, without and with the plug-in, against transformers in FP32.

pytest tests/real_engines/test_whole_vllm.py --checkpoint FOLDER, for a hybrid with an MTP head.
"""

import argparse
import inspect
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import engines, in_vllm
from specialized_decode.engine import routing

pytestmark = pytest.mark.gpu

CROWD = 80  # requests at a time: more than the largest graph of ours takes
ENGINES = [(drafts, plugged) for drafts in (0, 3) for plugged in (False, True)]
TOP = 5
DRAFTED = "spec_decode_num_drafts", "spec_decode_num_accepted_tokens"


class Counting(in_vllm.Profiling):
    def count_steps_without_metadata(self):
        state, self.without_metadata = self.model_runner.model_state, []
        stock = state.prepare_attn

        def prepare_attn(batch, *args, **kwargs):
            if not (metadata := stock(batch, *args, **kwargs)):
                self.without_metadata.append(batch.num_tokens_after_padding)
            return metadata

        state.prepare_attn = prepare_attn

    def count_stock_heads(self):
        """The calls that reach vLLM's own GEMM, outside any graph."""
        head, stock, self.heads = self.get_model().lm_head.weight, torch.nn.functional.linear, 0

        def linear(x, weight, bias=None):
            self.heads += weight is head
            return stock(x, weight, bias)

        torch.nn.functional.linear = linear

    def stock_heads(self):
        return self.heads

    def head_launches(self):
        """Of ours in the draft's LM head, while its graphs were warmed up and captured."""
        draft = self.get_draft_model()
        route = None if draft is None else routing.route_of(draft.lm_head)
        return route.launches.total() if route else 0

    def steps_without_metadata(self):
        """The tokens of each."""
        return self.without_metadata


def start_engine(folder, drafts, plugged, **options):
    options |= {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts}} if drafts else {}
    os.environ["SPECIALIZED_DECODE"] = str(int(plugged))
    engine = engines.vllm_engine(
        folder, dtype="bfloat16", worker_extension_cls=f"{__name__}.Counting", **options
    )
    engine.collective_rpc("count_steps_without_metadata")
    return engine


def outputs(engine, text, requests):
    """A request is where its prompt begins in the text, that prompt's length, and a count of new tokens."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": text[first : first + length]} for first, length, _ in requests]
    params = [
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, logprobs=TOP)
        for *_, count in requests
    ]
    return engine.generate(prompts, params, use_tqdm=False)


def plain(output):
    """A request's prompt, its tokens and their log-probabilities."""
    (own,) = output.outputs
    steps = [{token: each.logprob for token, each in step.items()} for step in own.logprobs]
    return output.prompt_token_ids, [*own.token_ids], steps


def run_crowd(folder, text, drafts, plugged):
    """The batch shrinks through every size of graph, with a few long requests among short ones.

    The recurrent state is FP32, as in published checkpoints, and there is no prefix cache.
    """
    engine = start_engine(
        folder,
        drafts,
        plugged,
        max_num_seqs=CROWD,
        mamba_ssm_cache_dtype="float32",
        enable_prefix_caching=False,
    )
    requests = [(100 * i, 1500 if i % 16 == 15 else 1 + 5 * (i % 23), 10 + 2 * i) for i in range(CROWD)]
    engine.collective_rpc("begin_profile")
    found = [*map(plain, outputs(engine, text, requests))]
    (sizes,), (profile,) = map(engine.collective_rpc, ("steps_without_metadata", "end_profile"))
    return {"requests": found, "kernels": profile["ours"], "largest": max(sizes, default=0)}


def run_engine(folder, text, drafts, plugged):
    """Each case's requests."""
    engine = start_engine(
        folder,
        drafts,
        plugged,
        max_model_len=1024,
        disable_log_stats=False,
        enable_prefix_caching=True,
        num_gpu_blocks_override=32 + 8 * drafts,
    )

    def counted(name):
        return sum(each.value for each in engine.get_metrics() if each.name == f"vllm:{name}")

    def generate(*requests):
        results = outputs(engine, text, requests)
        found["cached"] += sum(each.num_cached_tokens for each in results)
        return [*map(plain, results)]

    found = {"cached": 0}
    engine.collective_rpc("count_stock_heads")
    found["across blocks"] = generate((0, 150, 500))
    (found["stock heads"],) = engine.collective_rpc("stock_heads")
    found["joining and leaving"] = generate(*((700 * i, 1 + 23 * i, 20 + 37 * (i % 5)) for i in range(1, 15)))
    generate((12000, 800, 2))
    found["cached"] = 0
    found["after a prefix hit"], hit = generate((12000, 800, 100), (12000, 790, 100)), found["cached"]
    before = counted("num_preemptions")
    found["after a preemption"] = generate(*((13000 + 300 * i, 60, 900) for i in range(8)))
    found |= {"cached": hit, "preemptions": counted("num_preemptions") - before}
    engine.collective_rpc("begin_profile")
    generate((0, 10, 12))
    found["kernels"] = engine.collective_rpc("end_profile")[0]["ours"]
    before = [counted(each) for each in DRAFTED]
    generate(*((100 * i, 40, 24) for i in range(200)))  # short, so that the engines' texts stay the same
    rounds, accepted = (counted(each) - old for each, old in zip(DRAFTED, before, strict=True))
    (found["without metadata"],) = engine.collective_rpc("steps_without_metadata")
    (found["head launches"],) = engine.collective_rpc("head_launches")
    return found | {"tokens a round": rounds and 1 + accepted / rounds}


@pytest.fixture(scope="module")
def folder(pytestconfig):
    if not (folders := pytestconfig.getoption("checkpoint")):
        pytest.skip("needs --checkpoint")
    return folders[0]


def side_by_side(run, folder, keys):
    text = AutoTokenizer.from_pretrained(folder)(inspect.getsource(argparse)).input_ids
    with engines.processes(keys) as workers:
        started = {key: each.submit(run, folder, text, *key) for key, each in workers.items()}
        return {key: each.result() for key, each in started.items()}


@pytest.fixture(scope="module")
def runs(folder):
    return side_by_side(run_engine, folder, ENGINES)


@pytest.fixture(scope="module")
def exact(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()


@torch.no_grad()
def distance(exact, requests):
    """The root mean square, over the likeliest tokens after each request's own text."""
    gaps = []
    for prompt, tokens, steps in requests:
        logits = exact(torch.tensor([prompt + tokens[:-1]], device="cuda")).logits[0, len(prompt) - 1 :]
        for step, expected in zip(steps, logits.log_softmax(-1).cpu().numpy(), strict=True):
            gaps += [logprob - float(expected[token]) for token, logprob in step.items()]
    return float(torch.tensor(gaps).square().mean().sqrt())


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(
    "case", ["across blocks", "joining and leaving", "after a prefix hit", "after a preemption"]
)
def test_log_probabilities_are_as_close_as_vllms_own(runs, exact, drafts, case):
    theirs, ours = (distance(exact, runs[drafts, plugged][case]) for plugged in (False, True))
    print(f"{case}, {drafts} drafts: {ours:.4f} against {theirs:.4f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize(
    ("drafts", "kernels"),
    [(0, {"sd_gdn_decode", "sd_gdn_batch"}), (3, {"sd_gdn_verify", "sd_attention_verify"})],
)
def test_they_are_as_close_in_a_crowd(folder, exact, drafts, kernels):
    stock, plugged = side_by_side(run_crowd, folder, [(drafts, False), (drafts, True)]).values()
    theirs, ours = distance(exact, stock["requests"]), distance(exact, plugged["requests"])
    print(f"a crowd, {drafts} drafts: {ours:.4f} against {theirs:.4f}")
    assert ours <= 1.5 * theirs
    # With drafts, vLLM by itself is far off for a few requests, which would hide a fault in all others.
    theirs, ours = ([distance(exact, [each]) for each in run["requests"]] for run in (stock, plugged))
    print(f"nine in ten: {np.quantile(ours, 0.9):.4f} against {np.quantile(theirs, 0.9):.4f}")
    assert np.quantile(ours, 0.9) <= 1.5 * np.quantile(theirs, 0.9)
    assert {"sd_attention_decode", *kernels} <= {*plugged["kernels"]}
    assert 56 < plugged["largest"] / (1 + drafts) <= 64


@pytest.mark.parametrize("engine", ENGINES, ids=str)
def test_the_cases_have_happened(runs, engine):
    assert runs[engine]["cached"] > 0 and runs[engine]["preemptions"] > 0


def test_our_kernels_have_run(runs):
    assert not runs[0, False]["kernels"] and not runs[3, False]["kernels"]
    assert {"sd_attention_decode", "sd_gdn_decode"} <= {*runs[0, True]["kernels"]}
    assert {"sd_attention_verify", "sd_gdn_verify", "sd_attention_decode"} <= {*runs[3, True]["kernels"]}


@pytest.mark.parametrize("drafts", [0, 3])
def test_our_steps_have_had_no_metadata(runs, drafts):
    assert not runs[drafts, False]["without metadata"]
    assert len(runs[drafts, True]["without metadata"]) > 1000 / (1 + drafts)


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_targets_lm_head_has_been_ours_but_for_the_prompt(runs, drafts):
    assert runs[drafts, True]["stock heads"] < 5 < 100 < runs[drafts, False]["stock heads"]


def test_the_drafts_lm_head_has_been_ours(runs):
    assert [engine for engine in ENGINES if runs[engine]["head launches"]] == [(3, True)]


def test_as_many_drafts_are_accepted(runs):
    theirs, ours = (runs[3, plugged]["tokens a round"] for plugged in (False, True))
    print(f"tokens a round: {ours:.3f} against {theirs:.3f}")
    assert theirs > 1.2 and ours == pytest.approx(theirs, rel=0.05)
