"""Which copies are made, kept, rewritten and dropped, and when.

Without a GPU the emulator packs, and no step reads a copy.
"""

import signal
import warnings
import weakref

import pytest
import torch

import specialized_decode as sd
from specialized_decode import jit
from specialized_decode.engine import model_runner, packs
from specialized_decode.integrations.transformers.generate import generate_of
from specialized_decode.jit import memory
from specialized_decode.kernels import packing

from ..gpus import RTX_5090, SPARK
from ..kernels.test_packing import bits_of, unpacked
from ..kernels.test_projection import make
from ..models import assert_as_transformers, make_model

pytestmark = pytest.mark.filterwarnings(
    "error:no weights are packed", "error:.* stays unpacked", "ignore:the step calls"
)

SITES = 5


@pytest.fixture
def new_host(device, monkeypatch, only_packed):
    monkeypatch.setattr(model_runner, "can_pack", lambda device: True)
    monkeypatch.setattr(jit, "allocatable_bytes", lambda device: 2**40)
    return lambda: make_model(
        "llama", device, torch.bfloat16, num_hidden_layers=1, vocab_size=40, intermediate_size=48
    )


@pytest.fixture
def host(new_host):
    return new_host()


def copies_of(holder):
    held = (generate_of(holder).runners.own if isinstance(holder, torch.nn.Module) else holder._runner).packs
    return [site.projection for site in held.model.linears() if site.projection.packed]


def assert_current(holder, count=SITES):
    assert len(copies := copies_of(holder)) == count and all(
        torch.equal(unpacked(each)[0], bits_of(each)) for each in copies
    )


def generate(model, **options):
    return model.generate(
        torch.ones(1, 3, dtype=torch.long, device=model.device), max_new_tokens=3, **options
    )


def test_an_assistant_gets_no_second_copy(host, new_host, launches):
    sd.accelerate(host, pack_weights=True)
    generate(target := sd.accelerate(new_host()), assistant_model=host)
    assert launches["pack"] == SITES and target.generate.calls[-1].path != "stock"


def test_one_flipped_bit_has_its_matrix_repacked_where_it_lies(host, launches):
    sd.accelerate(host, pack_weights=True)
    before = [each.packed for each in copies_of(host)]
    generate(host)
    assert launches["pack"] == SITES
    host.model.layers[0].mlp.up_proj.weight.data.view(torch.int16)[40, 77] ^= 1
    generate(host)
    assert launches["pack"] == SITES + 1 and all(
        each.packed is was for each, was in zip(copies_of(host), before, strict=True)
    )
    assert_current(host)


def test_a_decoder_checksums_only_when_it_is_told_or_torch_has_counted_a_write(host, launches):
    decoder = sd.Decoder(host, pack_weights=True)
    host.lm_head.weight.data.neg_()
    decoder.open()
    assert launches["checksum"] == 1
    decoder.refresh_weights()
    assert_current(decoder)
    with torch.no_grad():
        host.lm_head.weight.mul_(2)
    decoder.open()
    assert_current(decoder)
    assert (launches["checksum"], launches["pack"]) == (3, SITES + 2)


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_an_optimizers_step_is_seen_by_a_decoder_and_a_scheduler(host, launches, fused):
    decoder, optimizer = (
        sd.Decoder(host, pack_weights=True),
        torch.optim.AdamW(host.parameters(), fused=fused),
    )
    host.lm_head.weight.grad = torch.ones_like(host.lm_head.weight)
    with sd.Scheduler(host, pack_weights=True) as scheduler:
        optimizer.step()
        for _ in range(2):
            decoder.open()
            scheduler.submit([5], sd.SamplingParams(1)).result()
    assert_current(decoder)
    assert_current(scheduler)
    assert (launches["checksum"], launches["pack"]) == (4, 2 * SITES + 2)


def test_a_new_binding_keeps_the_copies_that_still_hold(host, launches):
    decoder, layer = sd.Decoder(host, pack_weights=True), host.model.layers[0]
    host.lm_head.weight.data = host.lm_head.weight.data.clone()
    layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data * 3
    layer.self_attn.o_proj.register_forward_hook(lambda *_: None)
    assert_as_transformers(host, [5], decoder.step([decoder.open()], [5]))
    assert_current(decoder, SITES - 1)
    assert launches["pack"] == SITES + 1


def test_a_matrix_with_too_many_outliers_stays_as_it_is_for_as_long_as_it_has_them(host, monkeypatch):
    decoder, weight = sd.Decoder(host, pack_weights=True), host.model.layers[0].mlp.down_proj.weight
    kept, weight.data = weight.data, weight.data * (torch.arange(48, device=host.device) % 2)
    with pytest.raises(sd.SlowPathWarning, match=r"layers\.0\.mlp\.down_proj stays unpacked: more than one"):
        decoder.open()
    with warnings.catch_warnings(action="ignore"):
        assert_as_transformers(host, [5, 6], decoder.prefill([decoder.open()], [[5, 6]]))
        monkeypatch.setattr(jit, "allocatable_bytes", lambda device: 0)
        for values in (weight.data, kept):
            weight.data = values
            decoder.refresh_weights()
            assert_current(decoder, SITES - 1)
    monkeypatch.setattr(jit, "allocatable_bytes", lambda device: 2**40)
    decoder.refresh_weights()
    assert_current(decoder)


@pytest.mark.parametrize("trouble", ["too little is free", "the allocator refuses", "the kernel fails"])
def test_without_memory_or_a_kernel_it_warns_once_and_goes_on_unpacked(host, monkeypatch, launches, trouble):
    def fail(*_):
        raise (
            sd.KernelError("pack.cu does not compile")
            if "kernel" in trouble
            else torch.OutOfMemoryError("CUDA out of memory.")
        )

    message = "no weights are packed: " + ("pack.cu" if "kernel" in trouble else "a packed copy does not fit")
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True, action="always") as caught:
        if "free" in trouble:
            patch.setattr(jit, "allocatable_bytes", lambda device: 2**30)
        else:
            patch.setattr(packing, "pack" if "kernel" in trouble else "empty_copy", fail)
        generate(sd.accelerate(host, pack_weights=True))
        assert launches["checksum"] == 1 and message in str(sd.report(host))
        host.load_state_dict(host.state_dict())
        generate(host)
    assert sum(message in str(each.message) for each in caught) == 1 and not copies_of(host)
    host.load_state_dict(host.state_dict())
    generate(host)
    assert_current(host)


@pytest.mark.parametrize(
    ("gpu", "available_gib", "fits"),
    [(SPARK, 90, True), (SPARK, 1, False), (SPARK, None, False), (RTX_5090, 90, False)],
)
def test_the_page_cache_counts_as_free_on_unified_memory_alone(
    monkeypatch, tmp_path, gpu, available_gib, fits
):
    """The driver calls half a GiB free, as it does once a checkpoint has been read."""
    if available_gib:
        (tmp_path / "meminfo").write_text(
            f"MemFree: {2**19} kB\nMemAvailable: {available_gib * 2**20} kB\nHugePages_Total: 0\n"
        )
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    for module in (jit, memory):
        monkeypatch.setattr(module, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**29, 2**37))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert bool(packs._new_copies([make((64,), 64, "cpu")], torch.device("cpu"))) == fits


@pytest.mark.parametrize("trouble", [KeyboardInterrupt, RuntimeError])
def test_packing_that_is_cut_short_leaves_no_copy_of_other_weights(host, monkeypatch, trouble):
    def cut_short(*args):
        pack(*args)
        if trouble is RuntimeError:
            raise RuntimeError
        signal.raise_signal(signal.SIGINT)

    decoder, pack, kept = sd.Decoder(host, pack_weights=True), packing.pack, host.lm_head.weight.data
    host.lm_head.weight.data = -kept
    with monkeypatch.context() as patch, pytest.raises(trouble):
        patch.setattr(packing, "pack", cut_short)
        decoder.open()
    host.lm_head.weight.data = kept
    decoder.open()
    assert_current(decoder)


def test_a_copy_is_freed_before_the_next_is_made_and_by_restore(host, monkeypatch):
    def watched(*args):
        assert first() is None
        return empty_copy(*args)

    first, empty_copy = (
        weakref.ref(copies_of(sd.accelerate(host, pack_weights=True))[0].packed.tensors[0]),
        packing.empty_copy,
    )
    monkeypatch.setattr(packing, "empty_copy", watched)
    second = weakref.ref(copies_of(sd.accelerate(host, pack_weights=True))[0].packed.tensors[0])
    generate(host)
    sd.restore(host)
    assert second() is None
