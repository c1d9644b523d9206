"""vLLM's LM head, which its MTP head shares, on the target's plan and in the emulator."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers import vocab_parallel_embedding as embeddings
from vllm.model_executor.layers.utils import cuda_unquantized_gemm
from vllm.utils.torch_utils import set_default_torch_dtype

from specialized_decode.engine import routing
from specialized_decode.integrations.vllm import depths, plugin
from specialized_decode.kernels import projection as kernels
from specialized_decode.ops import eligibility
from specialized_decode.planner.making import projections_of
from specialized_decode.tactics import Skinny, Stock

from ..models import VOCABULARY, make_model
from ..tensors import error
from .standing_in import logged, stand_in
from .test_vllm_step import KINDS, _rank  # noqa: F401
from .vllm_steps import as_on_a_gpu, config_of, loaded, random_head

PLAN = {1: Skinny(16, 4, 2), 2: Stock(), 4: Skinny(16, 4, 2)}
TAKES = "INFO specialized-decode takes the draft's LM head, at sizes "
REFUSED = "at size 4, its logits are not those of our projection"
LEAVES = "INFO specialized-decode leaves the draft's LM head stock: "


@pytest.fixture
def started(monkeypatch, tmp_path):
    as_on_a_gpu(monkeypatch)
    launches = stand_in(monkeypatch)
    monkeypatch.setattr(eligibility, "check_step_device", lambda device: None)
    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", {})

    def plan_steps(model, counts):
        return {count: dict.fromkeys(projections_of(model), tactic) for count, tactic in PLAN.items()}

    monkeypatch.setattr(depths, "plan_steps", plan_steps)

    def start(dtype="bfloat16", gemm=cuda_unquantized_gemm, **options):
        """Gives the counts of the target's head or why it has none, those of the draft's, and the log."""
        monkeypatch.setattr(embeddings, "dispatch_unquantized_gemm", lambda: gemm)
        make_model("hybrid", **KINDS["hybrid"]).save_pretrained(tmp_path)
        config = config_of(tmp_path, dtype, **options)
        with set_default_torch_dtype(config.model_config.dtype):
            target, draft = loaded(config, tmp_path), random_head(config)
        draft.lm_head = target.lm_head
        worker = SimpleNamespace(
            vllm_config=config,
            device=torch.device("cpu"),
            model_runner=SimpleNamespace(decode_query_len=4),
            get_model=lambda: target,
            get_draft_model=lambda: draft,
        )
        with logged("vllm") as lines:
            head = depths.Depths(worker, lambda models: plugin._survey(worker, models), lambda: None)._head

        def is_ours(model, count, *, in_a_graph=True):
            x, before = torch.randn(count, 128).to(config.model_config.dtype), launches.total()
            logits = (routing.active()(model.compute_logits) if in_a_graph else model.compute_logits)(x)
            assert error(logits, F.linear(x.float(), target.lm_head.weight.float())[:, :VOCABULARY]) < 0.01
            return launches.total() > before

        assert not any(is_ours(target, count, in_a_graph=False) for count in PLAN)
        streams = torch.randn(4, 128).to(config.model_config.dtype)
        own = head if isinstance(head, str) else [count for count in range(1, 5) if head.run(streams[:count])]
        return own, [count for count in range(1, 5) if is_ours(draft, count)], lines

    with torch.no_grad():
        yield start


def test_the_heads_take_the_planned_counts(started):
    assert started() == ([1, 4], [1, 4], [f"{TAKES}1, 4"])


def test_a_gemm_of_vllms_own_keeps_its_count(started):
    found = started(gemm=lambda layer, x, weight, bias: F.linear(x, weight) if len(x) > 1 else x @ weight.T)
    assert found == ([4], [4], [f"{TAKES}4"])


@pytest.mark.parametrize(
    ("unwritten", "expected"),
    [(slice(None), REFUSED), (slice(VOCABULARY - 1, VOCABULARY), REFUSED), (slice(-1, None), [1, 4])],
    ids=["all", "one column", "padding, which vLLM drops from the target's"],
)
def test_a_tactic_that_leaves_logits_unwritten_is_refused(started, monkeypatch, unwritten, expected):
    def project(x, projection, out, *rest, **options):
        kept = out[:, unwritten].clone()
        real(x, projection, out, *rest, **options)
        if len(x) == 4:
            out[:, unwritten] = kept

    real = kernels.project
    monkeypatch.setattr(kernels, "project", project)
    target, counts, (warning, _) = started()
    assert counts == [1]
    assert target == expected
    assert warning.startswith("WARNING specialized-decode leaves the draft's LM head stock at size 4")


def test_only_the_targets_head_takes_fp16(started):
    assert started(dtype="float16") == ([1, 4], [], [f"{LEAVES}it is not a plain BF16 matrix"])


def test_an_fp32_head_stays_stock(started):
    reason = "its head_dtype is torch.float32"
    assert started(hf_overrides={"head_dtype": "float32"}) == (reason, [], [LEAVES + reason])
