"""A vLLM worker with vLLM's own Qwen3.5, as far as a CPU takes it. As a script it is one of two ranks."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.utils import cuda_unquantized_gemm
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.worker_base import WorkerBase

from specialized_decode.engine import routing

from ..tensors import error
from .standing_in import logged, randomize, routed_shapes, stand_in


def start_rank(folder, rank=0, ranks=1):
    """Making the arguments is what loads the plug-ins."""
    arguments = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, max_model_len=64, tensor_parallel_size=ranks
    )
    config = arguments.create_engine_config()
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.decode_cudagraph_capture_request_sizes = [1, 2, 4, 8, 128]
    with set_current_vllm_config(config):
        init_distributed_environment(ranks, rank, f"file://{folder}/store{ranks}", rank, "gloo")
        initialize_model_parallel(ranks)
    return config


class Worker(WorkerBase):
    def __init__(self, config, change=lambda model: None, drafts=False):
        super().__init__(config, 0, config.parallel_config.rank, "")
        self.device, self.model_runner, self._change = (
            torch.device("cpu"),
            SimpleNamespace(decode_query_len=1),
            change,
        )
        self._drafts = drafts

    def load_model(self):
        self.vllm_config.compilation_config.static_forward_context.clear()
        with set_current_vllm_config(self.vllm_config), set_default_torch_dtype(torch.bfloat16):
            self.model = randomize(initialize_model(self.vllm_config))
        for module in self.model.modules():
            if isinstance(getattr(module, "quant_method", None), UnquantizedLinearMethod):
                module.quant_method._gemm_impl = cuda_unquantized_gemm
        self.model.lm_head.cpu_linear = torch.nn.functional.linear
        self._change(self.model)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        """A draft of nothing but the target's head, which MTP shares."""
        return torch.nn.ModuleDict({"lm_head": self.model.lm_head}) if self._drafts else None


def as_a_rank(folder, rank):
    """Left to itself, each rank would choose another tile. Then the second one fails."""
    config, found = start_rank(folder, rank, 2), []
    for fails in (False, True):
        with pytest.MonkeyPatch.context() as patch, logged("vllm") as lines, torch.no_grad():
            launches = stand_in(patch, rows=(12, 16)[rank])
            if fails and rank:
                patch.setattr("specialized_decode.jit.load", lambda *_: 1 / 0)
            (worker := Worker(config)).load_model()
            mlp, x = worker.model.model.layers[0].mlp, torch.ones(2, 128, dtype=torch.bfloat16)
            with set_current_vllm_config(config):
                expected = mlp(x)
                with routing.active():
                    distance = error(mlp(x), expected)
        shapes = [*map(str, routed_shapes(worker.model))]
        found.append(
            {
                "launches": [[*key, n] for key, n in launches.items()],
                "shapes": shapes,
                "error": distance,
                "log": lines,
            }
        )
    (folder / f"rank{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    as_a_rank(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)
