"""The whole step on vLLM's own layers, caches and metadata, against transformers and vLLM's own forward.

`make test-engines` sets the environment. Our forward runs on its references.
"""

import copy
import functools
import operator
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle
from vllm.model_executor.layers.quantization import fp8
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder

from specialized_decode.formats import Fp8
from specialized_decode.integrations.vllm import depths, plugin
from specialized_decode.integrations.vllm.binding import bind
from specialized_decode.ops import eligibility, projection
from specialized_decode.tactics import Skinny, Stock

from ..models import VOCABULARY, make_model
from ..tensors import error
from .standing_in import logged, stand_in
from .vllm_steps import Engine, as_on_a_gpu, builds_metadata, config_of, loaded, random_head
from .vllm_worker import start_rank

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 128}
SLOTS_OF_VLLM = "vllm.v1.attention.backends.utils.mamba_get_block_table_tensor"
HEADS = {"linear_num_value_heads": 4, "linear_value_head_dim": 32}
KINDS = {
    "hybrid": SIZES | HEADS,
    "experts": SIZES | HEADS,
    "next": SIZES | HEADS,
    "qwen3": SIZES | {"max_position_embeddings": 4096},
    "qwen3_moe": SIZES,
    "mistral": SIZES,
    "llama": SIZES,
    "qwen2": SIZES,
}


@pytest.fixture(scope="module", autouse=True)
def _rank(tmp_path_factory):
    """With experts, or vLLM makes no group for them."""
    make_model("experts", **KINDS["experts"]).save_pretrained(folder := tmp_path_factory.mktemp("rank"))
    start_rank(folder)


@pytest.fixture(autouse=True)
def _on_a_cpu(monkeypatch):
    as_on_a_gpu(monkeypatch)
    stand_in(monkeypatch)
    monkeypatch.setattr(eligibility, "check_step_device", lambda device: None)
    monkeypatch.setattr(depths, "plan_steps", lambda model, counts: {count: {} for count in range(1, 13)})
    with torch.no_grad():
        yield


@pytest.fixture
def started(tmp_path):
    def start(kind, drafts=0, change=lambda model: None, head=False, rope=None, sizes=(), **options):
        (theirs := make_model(kind, **KINDS[kind] | dict(sizes))).save_pretrained(tmp_path)
        config = config_of(tmp_path, **options)
        if rope:  # vLLM takes the sections away from a model without images
            config.model_config.hf_text_config.rope_parameters |= rope
        change(model := loaded(config, tmp_path))
        return Engine(config, model, drafts, random_head(config) if head else None), theirs.model

    return start


def texts(length):
    return torch.randint(VOCABULARY, (3, length))


def is_whole(capture):
    return [*capture.reasons.values()] == [None]


@pytest.mark.parametrize("kind", KINDS)
def test_requests_join_leave_and_move_between_vllms_steps_and_ours(started, kind):
    (engine, theirs), ids = started(kind), texts(20)
    expected = theirs(ids).last_hidden_state
    for step in range(20):  # across the end of a block
        requests = [
            each for each, (first, end) in {2: (0, 20), 0: (3, 20), 1: (5, 9)}.items() if first <= step < end
        ]
        at = [engine.lengths[each] for each in requests]
        tokens = {each: [int(ids[each, index])] for each, index in zip(requests, at, strict=True)}
        output, capture = engine.step(tokens, ours=step not in (4, 17), padding=4 - len(requests))
        assert is_whole(capture) or step in (4, 17), capture.reasons
        assert error(output[: len(requests)], expected[requests, at]) < 1e-4


@pytest.mark.parametrize("caching", [False, True])
def test_gdn_slots_are_looked_up_in_the_runners_block_tables(started, caching):
    (engine, theirs), ids = started("hybrid", enable_prefix_caching=caching), texts(18)
    assert engine.config.cache_config.enable_prefix_caching == caching
    expected = theirs(ids).last_hidden_state
    for step in range(18):
        tokens = {each: [int(ids[each, step])] for each in (2, 0)}
        output, capture = engine.step(tokens, ours=True, padding=2, stale=True)
        assert capture.without_metadata() == [(4, 4)]
        assert error(output[:2], expected[[2, 0], step]) < 1e-4


@pytest.mark.parametrize("caching", [False, True])
def test_a_verify_step_finds_its_slots_and_accepted_tokens_without_metadata(started, caching):
    (engine, theirs), ids = started("hybrid", 3, enable_prefix_caching=caching), texts(40)
    expected = theirs(ids).last_hidden_state
    for step in range(7):
        counts, at = {2: 1 + step % 4, 0: 4 - step % 2}, [*engine.lengths]
        tokens = {each: ids[each, at[each] : at[each] + 4].tolist() for each in counts}
        output, capture = engine.step(tokens, ours=True, padding=1, stale=True)
        assert capture.without_metadata() == [(12, 3)]
        for rows, (each, count) in zip(output.split(4), counts.items(), strict=False):
            assert error(rows, expected[each, at[each] : at[each] + 4]) < 1e-4
            engine.accept(each, count)


@pytest.mark.parametrize(
    ("kind", "drafts", "size", "is_ours"),
    [
        ("hybrid", 3, 72, True),
        ("hybrid", 3, 256, True),
        ("hybrid", 3, 264, False),
        ("hybrid", 0, 72, False),
        ("experts", 3, 72, False),
    ],
)
def test_beyond_the_plan_only_a_dense_hybrids_verify_steps_are_ours(
    started, monkeypatch, kind, drafts, size, is_ours
):
    monkeypatch.setattr(plugin, "_counts", lambda worker: [size])
    (engine, theirs), ids, width = started(kind, drafts), texts(8), 1 + drafts
    expected = theirs(ids).last_hidden_state
    for at in (0, width):
        tokens = {each: ids[each, at : at + width].tolist() for each in (2, 0)}
        output, capture = engine.step(tokens, ours=True, padding=size // width - 2, stale=is_ours)
        assert capture.reasons == ({size: None} if is_ours else {})
        assert error(output[: 2 * width], expected[[2, 0], at : at + width].flatten(0, 1)) < 1e-4
        for each in tokens:
            engine.accept(each, width)


def test_a_stock_gemm_takes_each_of_vllms_merged_weights_whole(started, monkeypatch):
    (engine, _), heights, linear = started("hybrid"), [], projection.linear
    engine.step({0: [5]}, ours=True)
    monkeypatch.setattr(projection, "linear", lambda x, w, b: heights.append(len(w)) or linear(x, w, b))
    engine.step({0: [5]}, ours=True)
    merged = (each for each in engine.model.modules() if len(getattr(each, "output_sizes", ())) > 1)
    assert sorted(heights) == sorted(len(each.weight) for each in merged)


class Graph:
    pass


def captured(engine, sizes, others=(), *, drafting=False):
    """A manager has our graphs of `sizes`, and full graphs of `others` that are not ours."""
    capture, width = depths.Capture("a test", is_target=not drafting), 1 + engine.drafts
    graphs = {mock.Mock(num_tokens=size, num_reqs=size // width): Graph() for size in (*sizes, *others)}
    manager = SimpleNamespace(graphs=graphs)
    if drafting:
        engine.runner.speculator.prefill_cudagraph_manager = manager
    else:
        engine.runner.cudagraph_manager = manager
    for size in sizes:
        given = {"drafting": True, "hidden_states": torch.randn(size, 128)} if drafting else {}
        engine.step({0: [5] * width}, ours=True, padding=size // width - 1, capture=capture, **given)
    engine.depths.captured(capture, manager)
    return capture


def test_a_verify_step_builds_metadata_unless_the_first_drafts_graph_is_ours_too(started):
    engine, _ = started("hybrid", 1, head=True)

    def without():
        return [size for size in (2, 4, 6, 8) if not builds_metadata(engine, CUDAGraphMode.FULL, size, 2)]

    captured(engine, [2, 4, 6], others=[8])
    assert not without()
    captured(engine, [2, 8], others=[4], drafting=True)
    assert without() == [2]


def test_only_steps_that_replay_a_graph_of_ours_build_no_metadata(started):
    engine, _ = started("hybrid")
    capture = captured(engine, [4, 2, 1], others=[2, 8])
    assert [size for size in range(1, 9) if not builds_metadata(engine, CUDAGraphMode.FULL, size)] == [1, 4]
    assert all(builds_metadata(engine, mode, 4) for mode in (CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE))
    engine.depths.captured(capture, SimpleNamespace(graphs={}))  # another engine's
    assert not builds_metadata(engine, CUDAGraphMode.FULL, 4)
    engine.runner.cudagraph_manager.graphs.clear()
    assert builds_metadata(engine, CUDAGraphMode.FULL, 4)


def test_graphs_of_one_size_and_two_widths_are_told_apart(started):
    """As where the number of drafts follows the batch."""
    engine, _ = started("hybrid")
    capture, manager = captured(engine, [4]), engine.runner.cudagraph_manager
    manager.graphs[mock.Mock(num_tokens=4, num_reqs=2)] = Graph()
    engine.depths.captured(capture, manager)
    assert [builds_metadata(engine, CUDAGraphMode.FULL, 4, width) for width in (1, 2)] == [False, True]


@pytest.fixture
def head_launches(monkeypatch):
    """The head has a tactic, but at size 8. Its kernel takes no FP32, so a stock GEMM stands in."""

    def plan_steps(model, counts):
        return {count: {model.head.projection.shape: Skinny(16, 4, 2)} for count in (2, 4, 12)} | {8: {}}

    def launch(x, head, out, *_, **__):
        launches.append(len(x))
        projection.project(x, head, Stock(), out=out)

    launches = []
    monkeypatch.setattr(depths, "plan_steps", plan_steps)
    monkeypatch.setattr(projection.kernels, "project", launch)
    return launches


def sampled_logits(engine, hidden):
    """The logits that vLLM's sampler would get, and whether its own head has run for them."""
    with mock.patch.object(engine.model.lm_head, "cpu_linear", wraps=torch.nn.functional.linear) as stock:
        return engine.runner.model_state.compute_sample_logits(hidden.clone()), stock.called


@pytest.mark.parametrize(("kind", "drafts"), [("hybrid", 0), ("hybrid", 3), ("qwen3", 0), ("llama", 0)])
def test_our_step_ends_with_the_head_whose_logits_the_sampler_gets(started, head_launches, kind, drafts):
    (engine, theirs), ids, width = started(kind, drafts), texts(4), 1 + drafts
    expected = theirs(ids[[2, 1], :width]).last_hidden_state.flatten(0, 1) @ engine.model.lm_head.weight.T
    captured(engine, [size := 12 if drafts else 4])
    head_launches.clear()
    tokens = {each: ids[each, :width].tolist() for each in (2, 1)}
    hidden, _ = engine.step(tokens, ours=True, padding=size // width - 2)
    for again in (False, True):
        logits, is_stock = sampled_logits(engine, hidden[: 2 * width])
        assert (is_stock, head_launches) == (again, [size])
        assert error(logits, expected[:, :VOCABULARY]) < 1e-4
        logits.fill_(-torch.inf)


@pytest.mark.parametrize(
    ("mode", "size", "logits"),
    [("PIECEWISE", 4, 4), ("FULL", 4, 1), ("FULL", 8, 4), ("FULL", 12, 4)],
    ids=["another mode", "a prompt's last token alone", "no tactic", "not our graph"],
)
def test_any_other_step_runs_vllms_head(started, head_launches, mode, size, logits):
    engine, _ = started("hybrid", 3)
    captured(engine, [4, 8], others=[12])
    builds_metadata(engine, CUDAGraphMode.FULL, 4, 4)  # a dummy run, which nothing samples
    builds_metadata(engine, CUDAGraphMode[mode], size, 4, logits=logits)
    assert sampled_logits(engine, torch.randn(logits, 128))[1]


def test_what_is_done_around_the_head_after_the_start_still_holds(started, head_launches):
    engine, _ = started("hybrid")
    captured(engine, [2])
    processor = engine.model.logits_processor
    for change, is_stock in (
        (lambda: vars(processor).update(soft_cap=0.1, scale=3.0), False),
        (lambda: processor.register_forward_hook(lambda module, given, out: out + 1), False),
        (lambda: processor.register_forward_pre_hook(lambda module, given: (given[0], -given[1])), True),
        (lambda: processor._forward_pre_hooks.clear(), False),
        (lambda: processor.register_forward_pre_hook(lambda module, given: steer(given[1][1:])), True),
        (lambda: processor._forward_pre_hooks.clear(), False),
        (lambda: processor.register_forward_pre_hook(lambda module, given: steer(given[1].data)), True),
        (lambda: processor._forward_pre_hooks.clear(), False),
    ):
        change()
        hidden, _ = engine.step({0: [5], 1: [9]}, ours=True)
        with torch.inference_mode():
            logits, has_run = sampled_logits(engine, hidden)
        assert error(logits, engine.model.compute_logits(hidden)) < 1e-4 and has_run == is_stock


def steer(hidden):
    hidden.add_(3)


def steer_by_hook(model):
    model.register_forward_hook(lambda module, given, out: steer(out))


def steer_by_class(model):
    class Steered(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) + 3

    model.__class__ = Steered


@pytest.mark.parametrize("kind", ["hybrid", "qwen3"])
@pytest.mark.parametrize(
    ("change", "reason"), [(steer_by_hook, "has a forward hook"), (steer_by_class, "Steered may change")]
)
def test_a_model_that_changes_the_stacks_output_keeps_its_head(started, head_launches, kind, change, reason):
    engine, _ = started(kind)
    change(engine.model)
    with logged("vllm") as lines:
        captured(engine, [2]).report()
    assert "runs the whole step" in lines[0] and "leaves the target's LM head stock" in lines[1]
    assert reason in lines[1]
    hidden, _ = engine.step({0: [5], 1: [9]}, ours=True)
    assert error(sampled_logits(engine, hidden)[0], engine.model.compute_logits(hidden)) < 1e-4


def steering(stock, strength=0):
    """Has all the names of the method that it replaces. No comparison finds it while `strength` is 0."""

    @functools.wraps(stock)
    def method(*args, **kwargs):
        next(each for each in args if isinstance(each, torch.Tensor)).data.add_(strength)
        return stock(*args, **kwargs)

    return method


@pytest.mark.parametrize("owner_of", [type, lambda each: each], ids=["of a class", "of an object"])
@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("runner.model_state", "compute_sample_logits"),
        ("model", "compute_logits"),
        ("model.logits_processor", "_get_logits"),
        ("model.lm_head.quant_method", "apply"),
    ],
)
def test_a_method_of_the_users_before_the_head_still_holds(started, head_launches, path, name, owner_of):
    engine, _ = started("hybrid")
    captured(engine, [2])
    owner = owner_of(operator.attrgetter(path)(engine))
    with mock.patch.object(owner, name, steering(getattr(owner, name), 3)):
        hidden, _ = engine.step({0: [5], 1: [9]}, ours=True)
        expected = (hidden + 3) @ engine.model.lm_head.weight.T
        assert error(sampled_logits(engine, hidden)[0], expected[:, :VOCABULARY]) < 1e-4
    assert not sampled_logits(engine, engine.step({0: [5], 1: [9]}, ours=True)[0])[1]


@pytest.mark.parametrize("name", ["execute_model", "sample_tokens", "sample"])
def test_a_method_of_the_users_in_the_runner_may_change_the_hidden_states(started, head_launches, name):
    engine, _ = started("hybrid")
    captured(engine, [2])
    setattr(engine.runner, name, steering(getattr(engine.runner, name)))
    hidden = engine.step({0: [5], 1: [9]}, ours=True)[0] + 3
    assert error(sampled_logits(engine, hidden)[0], engine.model.compute_logits(hidden)) < 1e-4


def new_data(model):
    model.lm_head.weight.data = model.lm_head.weight.flip(0)


def new_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0), requires_grad=False)


def new_method(model):
    class Shifted(type(model.lm_head.quant_method)):
        def apply(self, *args, **kwargs):
            return super().apply(*args, **kwargs) + 3

    model.lm_head.quant_method = Shifted()


def new_processor(model):
    model.logits_processor = copy.deepcopy(model.logits_processor)
    model.logits_processor.register_forward_pre_hook(lambda module, given: steer(given[1]))


@pytest.mark.parametrize("change", [new_data, new_parameter, new_method, new_processor])
def test_a_part_of_the_head_that_is_replaced_after_the_start_holds(started, head_launches, change):
    engine, _ = started("hybrid")
    captured(engine, [2])
    change(engine.model)
    hidden, _ = engine.step({0: [5], 1: [9]}, ours=True)
    logits, _ = sampled_logits(engine, hidden)
    engine.model.lm_head.cpu_linear = torch.nn.functional.linear  # the CPU's own keeps the first weight
    assert error(logits, engine.model.compute_logits(hidden)) < 1e-4


def test_logits_that_are_kept_outlast_the_next_step(started, head_launches):
    (engine, _), kept, expected = started("hybrid"), [], []
    captured(engine, [2])
    engine.model.logits_processor.register_forward_hook(lambda module, given, out: kept.append(out))
    for token in (5, 17, 33):
        hidden, _ = engine.step({0: [token], 1: [token + 1]}, ours=True)
        assert not sampled_logits(engine, hidden)[1]
        expected.append(hidden @ engine.model.lm_head.weight.T)
    assert error(torch.cat(kept), torch.cat(expected)[:, :VOCABULARY]) < 1e-4


def test_the_log_names_a_method_of_the_users_before_the_head(started, head_launches):
    def change(model):
        model.compute_logits = steering(model.compute_logits)

    with logged("vllm") as lines:
        captured(started("hybrid", change=change)[0], [2]).report()
    assert lines[1].endswith("stock: the compute_logits of its Qwen3_5ForCausalLM has been replaced")


def test_the_log_gives_the_sizes_whose_graphs_have_the_head(started, head_launches):
    with logged("vllm") as lines:
        captured(started("hybrid")[0], [2, 4, 8]).report()
    assert lines[1:] == ["INFO specialized-decode takes the target's LM head, at sizes 2, 4"]


def test_a_drafts_graph_of_ours_schedules_no_flash_attention(started):
    engine, _ = started("hybrid", 1, head=True)
    drafter, calls, capture = engine.runner.speculator, [], depths.Capture("a test", is_target=False)
    drafter.block_tables = SimpleNamespace(cp_size=1)
    drafter.attn_groups = [[SimpleNamespace(update_draft_decode_metadata=calls.append)]]
    for run in ("warm-up", "capture"):
        update = mock.Mock(side_effect=lambda *_, run=run: drafter._update_draft_decode_metadata(run, 1))
        with engine.draft.register_forward_pre_hook(update):
            engine.step(
                {0: [5]}, ours=True, drafting=True, capture=capture, hidden_states=torch.randn(1, 128)
            )
    drafter._update_draft_decode_metadata("afterwards", 1)
    assert is_whole(capture) and calls == ["warm-up", "afterwards"]


def test_a_graph_that_needs_metadata_has_no_head(started, head_launches):
    engine, _ = started("hybrid")
    engine.runner.vllm_config.kv_transfer_config = 1
    head_launches.clear()
    assert is_whole(captured(engine, [2])) and not head_launches
    assert sampled_logits(engine, torch.randn(1, 128))[1]


def copy_tables(patch, runner):
    stock = TritonAttentionMetadataBuilder.build
    patch.setattr(
        TritonAttentionMetadataBuilder,
        "build",
        lambda *args: replace(made := stock(*args), block_table=made.block_table.clone()),
    )


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch, runner: vars(runner.vllm_config).update(speculative_config=1), "its drafter"),
        (lambda patch, runner: vars(runner.vllm_config).update(kv_transfer_config=1), "its KV connector"),
        (lambda patch, runner: patch.setattr("vllm.__version__", "0.99.0"), "of vLLM 0.99.0"),
        (lambda patch, runner: runner.attn_groups[0][0].layer_names.append("outer"), "outside its stack"),
        (lambda patch, runner: patch.delattr(SLOTS_OF_VLLM), "cannot import"),
        (copy_tables, "block tables or lengths of its own"),
    ],
)
def test_the_metadata_is_built_where_anything_may_need_it(started, monkeypatch, spoil, reason):
    engine, _ = started("hybrid")
    spoil(monkeypatch, engine.runner)
    with logged("vllm") as lines:
        captured(engine, [2]).report()
    assert "runs the whole step" in lines[0] and reason in lines[1]
    assert builds_metadata(engine, CUDAGraphMode.FULL, 2)


def test_a_routed_graph_keeps_its_metadata(started, monkeypatch):
    engine, _ = started("hybrid", change=lambda model: swap_gates(monkeypatch, model.model.layers))
    assert captured(engine, [2]).reasons[2] and builds_metadata(engine, CUDAGraphMode.FULL, 2)


def pools(engine):
    held = (getattr(layer, "kv_cache", ()) for layer in engine.layers.values())
    return [pool[1:] for each in held for pool in (each if isinstance(each, tuple) else [each])]


def both_ways(engine, tokens, **options):
    """vLLM's output and ours from one state, which both must leave the same."""
    before, lengths = [each.clone() for each in pools(engine)], [*engine.lengths]
    theirs, _ = engine.step(tokens, ours=False, **copy.deepcopy(options))
    left, engine.lengths = [each.clone() for each in pools(engine)], lengths
    for pool, old in zip(pools(engine), before, strict=True):
        pool.copy_(old)
    ours, capture = engine.step(tokens, ours=True, **options)
    assert is_whole(capture), capture.reasons
    assert all(torch.allclose(*each, atol=1e-4) for each in zip(pools(engine), left, strict=True))
    return theirs, ours


@pytest.mark.parametrize(("kind", "drafts"), [("hybrid", 3), ("next", 2), ("mistral", 1)])
def test_verify_steps_leave_the_states_as_vllms_do(started, kind, drafts):
    (engine, theirs), ids, width = started(kind, drafts), texts(40), 1 + drafts
    expected = theirs(ids).last_hidden_state
    for step in range(7):
        counts, at = {2: 1 + step % width, 0: width}, [*engine.lengths]
        tokens = {each: ids[each, at[each] : at[each] + width].tolist() for each in counts}
        tokens[2][counts[2] :] = [7] * (width - counts[2])
        _, output = both_ways(engine, tokens, padding=1)
        for rows, (each, count) in zip(output.split(width), counts.items(), strict=False):
            assert error(rows[:count], expected[each, at[each] : at[each] + count]) < 1e-4
            engine.accept(each, count)


@pytest.mark.parametrize("kind", ["hybrid", "experts"])
def test_the_mtp_head_gives_vllms_own_states(started, kind):
    engine, _ = started(kind, 2, head=True)
    for width in (3, 1, 1, 3):
        tokens = dict(enumerate(texts(width).tolist()))
        theirs, ours = both_ways(engine, tokens, drafting=True, hidden_states=torch.randn(3 * width, 128))
        assert error(ours, theirs) < 1e-4


def test_the_mtp_head_takes_embeddings(started):
    engine, _ = started("hybrid", 2, head=True)
    given = {"inputs_embeds": torch.randn(3, 128), "hidden_states": torch.randn(3, 128)}
    theirs, ours = both_ways(engine, {0: [0], 1: [0], 2: [0]}, drafting=True, **given)
    assert error(ours, theirs) < 1e-4


@pytest.mark.parametrize("interleaved", [False, True])
def test_embeddings_and_an_images_positions_are_taken_as_given(started, interleaved):
    engine, _ = started("hybrid", rope={"mrope_section": [2, 1, 1], "mrope_interleaved": interleaved})
    for _ in range(3):
        given = {
            "input_ids": None,
            "inputs_embeds": torch.randn(2, 128),
            "positions": torch.randint(60, (3, 2)),
        }
        before = given["inputs_embeds"].clone()
        theirs, ours = both_ways(engine, {0: [0], 1: [0]}, **given)
        assert error(ours, theirs) < 1e-4 and torch.equal(given["inputs_embeds"], before)


def test_the_layers_that_a_drafter_reads_come_back_too(started):
    engine, _ = started("hybrid", change=lambda model: model.set_aux_hidden_state_layers((0, 2)))
    (theirs, their_taps), (ours, our_taps) = both_ways(engine, {0: [5], 1: [9]})
    assert len(our_taps) == 2 and error(torch.cat([ours, *our_taps]), torch.cat([theirs, *their_taps])) < 1e-4


def test_no_weight_is_copied(started):
    engine, _ = started("experts")
    for parameter in engine.model.parameters():
        parameter.mul_(1.25)
    theirs, ours = both_ways(engine, {0: [5]})
    assert error(ours, theirs) < 1e-4


def reported(engine, steps=1):
    with logged("vllm") as lines:
        for _ in range(steps):
            output, capture = engine.step({0: [5]}, ours=True, padding=7)
        capture.report()
    return output, lines


def test_the_log_gives_each_graphs_depth(started):
    _, lines = reported(started("hybrid")[0])
    assert lines == [
        "INFO specialized-decode runs the whole step in a test, at sizes 8",
        "INFO specialized-decode leaves the target's LM head stock: "
        "the plan has no tactic that replaces its GEMM",
    ]


def swap_gates(patch, layers):
    stock = (kind := type(layers[0].linear_attn)).split_ba
    patch.setattr(kind, "split_ba", lambda *args: stock(*args)[::-1])


def turn_further(patch, layers):
    stock = (rotary := layers[1].self_attn.rotary_emb)._forward_method
    patch.setattr(rotary, "_forward_method", lambda positions, *rest: stock(positions + 1, *rest))


def hook(patch, layers):
    layers[2].mlp.register_forward_hook(lambda *_: None)


def wrap_a_forward(patch, layers):
    patch.setattr(kind := type(layers[2].mlp), "forward", steering(kind.forward))


def wrap_a_gemm(patch, layers):
    method = layers[2].mlp.down_proj.quant_method
    method.apply = steering(method.apply)


def cap_softly(patch, layers):
    layers[1].self_attn.attn.impl.logits_soft_cap = 30


def gate_otherwise(patch, layers):
    layers[0].linear_attn.norm.activation = "sigmoid"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (swap_gates, "of layer 0 is"),
        (turn_further, "of layer 1 is"),
        (hook, "layers.2: its Qwen3MoeMLP has a forward hook"),
        (wrap_a_forward, "the forward of its Qwen3MoeMLP has been replaced"),
        (wrap_a_gemm, "layers.2: the apply of its UnquantizedLinearMethod has been replaced"),
        (cap_softly, "logits_soft_cap=30"),
        (gate_otherwise, "activation=sigmoid"),
    ],
)
def test_a_model_that_computes_something_else_is_routed_with_the_reason(started, monkeypatch, spoil, reason):
    engine, _ = started("hybrid", change=lambda model: spoil(monkeypatch, model.model.layers))
    output, (first, *_) = reported(engine, steps=2)
    assert first.startswith("INFO specialized-decode only routes in a test, at sizes 8: ") and reason in first
    assert not engine.depths._unrouted
    engine.lengths[0] = 0
    for pool in pools(engine):
        pool.zero_()
    expected = [engine.step({0: [5]}, ours=False, padding=7)[0] for _ in "ab"][-1]
    assert error(output[:1], expected[:1]) < 1e-5


def test_a_hook_on_every_module_keeps_routing(started):
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert reported(started("qwen3")[0])[1][0].endswith("has a forward hook")


def test_lora_keeps_routing(started):
    engine, _ = started("qwen3", enable_lora=True)
    assert reported(engine)[1][0].endswith("only routes in a test, at sizes 8: LoRA is enabled")


@pytest.mark.parametrize("backend", ["FLASHINFER_CUTEDSL", "FLASHINFER_CUTLASS"])
def test_experts_are_read_as_flashinfers_backends_arrange_them(started, backend):
    def rearrange(model):
        for experts in (each.mlp.experts.routed_experts for each in model.model.layers):
            experts.quant_method.unquantized_backend = kind = oracle.UnquantizedMoeBackend[backend]
            experts.as_loaded = experts.w13_weight.data.clone()
            experts.w13_weight.data, _ = oracle.convert_to_unquantized_kernel_format(
                kind, experts.moe_config, experts.w13_weight.data, experts.w2_weight.data
            )
            assert not torch.equal(experts.as_loaded, experts.w13_weight)

    engine, _ = started("qwen3_moe", change=rearrange, sizes={"moe_intermediate_size": 64})
    theirs, ours = both_ways(engine, {0: [5], 1: [9]})
    assert error(ours, theirs) < 1e-4


class Dequantizing:
    """In the place of vLLM's FP8 kernels, which need a GPU."""

    def __getattr__(self, name):
        return lambda *_: None

    def apply_weights(self, layer, x, bias):
        return torch.nn.functional.linear(x, Fp8().values((layer.weight, layer.weight_scale_inv)), bias)


def test_fp8_blocks_are_read_where_vllm_has_loaded_them(tmp_path, monkeypatch):
    """As in published checkpoints, GDN's gates stay plain."""
    sizes = {"head_dim": 64, "intermediate_size": 256, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    theirs, plain = make_model(**KINDS["hybrid"] | sizes), ("in_proj_a", "in_proj_b", "lm_head")
    tensors, kept = {name: each.clone() for name, each in theirs.state_dict().items()}, []
    for name, module in theirs.named_modules():
        if name.endswith(plain):
            kept.append(name)
        elif isinstance(module, torch.nn.Linear):
            scales = (1 + torch.rand([size // 128 for size in module.weight.shape])) / 500
            codes = (module.weight / scales.kron(torch.ones(128, 128))).to(torch.float8_e4m3fn)
            module.weight.copy_(codes.float() * scales.kron(torch.ones(128, 128)))
            tensors |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
    theirs.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    monkeypatch.setattr(fp8, "init_fp8_linear_kernel", lambda **_: Dequantizing())
    (config := config_of(tmp_path)).quant_config = fp8.Fp8Config(True, "dynamic", kept, [128, 128])
    engine, ids = Engine(config, loaded(config, tmp_path)), texts(5)
    for token, expected in zip(ids[0].tolist(), theirs.model(ids[:1]).last_hidden_state[0], strict=True):
        output, capture = engine.step({0: [token]}, ours=True)
        assert is_whole(capture), capture.reasons
        assert error(output[0], expected) < 1e-4
    assert all(site.projection.shape.quantized for site in bind(engine.model, 64).model.layers[0].linears())


@pytest.mark.parametrize("activation", [None, torch.tanh])
def test_the_comparison_tells_on_dummy_weights_too_and_leaves_them_as_they_were(started, activation):
    def change(model):
        for parameter in model.parameters():
            parameter.uniform_(-1e-3, 1e-3)
        if activation:
            model.model.layers[0].mlp.act_fn._forward_method = lambda x: activation(x[:, :200]) * x[:, 200:]
        before.extend(each.clone() for each in model.parameters())

    before = []
    engine, _ = started("qwen3", change=change, load_format="dummy")
    _, (line, *_) = reported(engine)
    assert ("the output of layer 0" if activation else "runs the whole step") in line
    assert all(map(torch.equal, engine.model.parameters(), before))


def test_offloaded_weights_keep_routing(started):
    def offload(model):
        model.model.layers[1].mlp.down_proj.weight._vllm_is_uva_offloaded = True

    assert reported(started("qwen3", change=offload)[0])[1][0].endswith("its weight is offloaded to the CPU")


def test_a_size_without_a_plan_and_a_draft_model_are_routed(started):
    engine, _ = started("qwen3")
    _, capture = engine.step({0: [5]}, ours=True, padding=15)
    assert capture.reasons == {16: "its projections have no plan of ours at that size"}
    _, capture = Engine(engine.config, engine.model, draft=engine.model).step(
        {0: [5]}, ours=True, drafting=True
    )
    assert capture.reasons == {1: "its drafter is no MTP head"}
