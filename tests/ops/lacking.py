"""Uses the package as a program would, on a machine that lacks something: python -m tests.ops.lacking DEVICE
[PACKAGE].

PACKAGE cannot be imported. It prints what `use_everything` gives.
"""

import json
import sys
import warnings


def use_everything(device):
    """Checks `generate` and `score` against transformers.

    Gives the paths, the warnings and the plug-in's log.
    """
    import torch
    from torch import nn

    import specialized_decode as sd
    from specialized_decode.integrations.plugin import in_graph, starting

    from ..models import make_model, separately
    from ..real_engines.standing_in import logged
    from ..tensors import error

    dtype, paths = torch.bfloat16 if device == "cuda" else torch.float32, []
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        torch.backends.cudnn.flags(enabled=False),
    ):
        for kind in ("hybrid", "gpt2"):
            model, prompts = make_model(kind, device, dtype), torch.randint(3, 50, (65, 4), device=device)
            options = {"max_new_tokens": 3, "do_sample": False}
            expected = [model.generate(each, **options) for each in (prompts[:1], prompts)]
            scores = sd.score(model, [5, 6], [[7], [8, 9]], [3, 4])
            assert error(scores.log(), separately(model, [5, 6], [[7], [8, 9]], [3, 4])[0]) < 0.02
            sd.accelerate(model)
            assert all(torch.equal(model.generate(each[:, :4], **options), each) for each in expected)
            paths += [call["path"] for call in sd.report(model).to_dict()["calls"]]
    layer = nn.Linear(1024, 64, device=device, dtype=torch.bfloat16).requires_grad_(False)
    with logged("vllm") as lines:
        survey = starting.Survey(
            layer.weight.device, [layer], lambda *_: True, [1], lambda: lines.append("installed")
        )
        starting.start("vllm", lambda: None, lambda: survey)
    with in_graph.Graphs("vllm", "").running(1):
        out = in_graph.linear(layer, x := torch.ones_like(layer.weight[:1]), layer.bias)
    assert out is None or error(out, layer(x)) < 0.01
    ours = [str(each.message) for each in caught if each.category is sd.SlowPathWarning]
    return {"paths": paths, "warnings": ours, "plug-in": lines}


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[2:]))
    from specialized_decode.tools.doctor import examine

    found = use_everything(sys.argv[1])
    found["doctor"] = {
        each.check: f"{each.detail}. {each.advice}" for each in examine() if each.status == "problem"
    }
    print(json.dumps(found))
