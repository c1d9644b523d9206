"""Compares our steps with the installed transformers, in FP32 on a CPU.

`models/proof/release.py` runs it as a program.

It reads a twin's description from standard input, and prints the verdict as its last line.
"""

import copy
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import specialized_decode as sd

from ..errors import first_line, unsupported_reason
from ..models.families import family_of
from ..models.proof import release
from ..models.proof.twin import VOCABULARY
from ..reference.tokens import sampling_weights

_TOLERANCE = 1e-4  # in relative L2 norm; FP32 sums in another order differ by about 1e-6
_PROMPT, _NEW = 70, 6  # the prompt passes a page and a chunk of the delta rule


class DifferenceError(Exception):
    """Our result is not transformers'. The message names what differs."""


def _build(twin: dict[str, Any]) -> Any:
    kind = getattr(transformers, twin["class"])
    model = kind._from_config(
        kind.config_class.from_dict(twin["config"]), attn_implementation=twin.get("attn_implementation")
    )
    for name, parameter in model.float().named_parameters():
        noise = torch.randn_like(parameter)
        if name.endswith("A_log"):
            parameter.copy_(noise - 3)  # a long memory
        elif parameter.dim() == 1:
            parameter.add_(0.3 * noise)
        else:
            parameter.copy_(1.5 * noise * parameter.shape[-1] ** -0.5)
    return model.eval()


def _require_close(what: str, ours: Tensor, theirs: Tensor) -> None:
    if (
        ours.shape != theirs.shape
        or not (ours.double() - theirs).norm() <= _TOLERANCE * theirs.double().norm()
    ):
        raise DifferenceError(f"its {what} differ from ours")


def _compare_steps(model: Any) -> None:
    if family_of(model) is None:
        return
    tokens, decoder = torch.randint(1, VOCABULARY, (_PROMPT,)).tolist(), sd.Decoder(model)
    slot = decoder.open()
    for count in (_PROMPT - 2, _PROMPT - 1):
        ours = (
            decoder.step([slot], [tokens[count - 1]])
            if count > _PROMPT - 2
            else decoder.prefill([slot], [tokens[:count]])
        )
        # Frequencies that follow the length differ between a step and a forward pass over all tokens.
        if count == _PROMPT - 2 or not unsupported_reason(decoder._runner.model.check_verifiable):
            _require_close(
                "logits",
                ours[0],
                model(input_ids=torch.tensor([tokens[:count]]), use_cache=False).logits[0, -1],
            )


def _compare_generation(stock: Any) -> None:
    ours = sd.accelerate(copy.deepcopy(stock))

    def both(caches: list[Any], **options: Any) -> list[Any]:
        options |= {"max_new_tokens": _NEW, "do_sample": False, "return_dict_in_generate": True}
        extras = [{"past_key_values": cache} for cache in caches] or [{}, {}]
        found = [model.generate(**options, **more) for model, more in zip((ours, stock), extras, strict=True)]
        if (call := sd.report(ours).to_dict()["calls"][-1])["path"] == "stock":
            raise DifferenceError(f"a call stays stock: {call['reason']}")
        _require_close("tokens", found[0].sequences, found[1].sequences)
        if options.get("output_logits"):
            _require_close("logits in generate", torch.stack(found[0].logits), torch.stack(found[1].logits))
        return found

    ids = torch.randint(1, VOCABULARY, (2, _PROMPT))
    ids[1, :-9] = 0
    mask = (ids != 0).long()
    first = both([], input_ids=ids, attention_mask=mask, output_logits=True)
    stop = int(first[1].sequences[0, _PROMPT + 1])
    both(
        [],
        input_ids=ids[:1],
        attention_mask=mask[:1],
        repetition_penalty=3.0,
        min_new_tokens=4,
        sequence_bias=[[[5], 2.0]],
        bad_words_ids=[[int(first[1].sequences[0, _PROMPT])]],
        suppress_tokens=[int(first[1].sequences[0, _PROMPT + 2])],
        eos_token_id=stop,
    )
    both([], inputs_embeds=stock.get_input_embeddings()(ids), attention_mask=mask, output_logits=True)
    longer = torch.cat([first[1].sequences, ids[:, -3:]], dim=1)
    mask = torch.nn.functional.pad(mask, (0, _NEW + 3), value=1)
    caches = [
        next(value for value in output.values() if isinstance(value, transformers.Cache)) for output in first
    ]
    both(
        caches[::-1], input_ids=longer, attention_mask=mask, output_logits=True
    )  # each goes on from the other's

    for filters in ((0.7, 9, 1.0, 0.0), (1.3, 0, 0.8, 0.0), (1.1, 40, 0.95, 0.1)):
        options: dict[str, Any] = dict(zip(("temperature", "top_k", "top_p", "min_p"), filters, strict=True))
        options |= {"min_p": options["min_p"] or None, "output_scores": True, "output_logits": True}
        found = stock.generate(
            ids[:1], do_sample=True, max_new_tokens=1, return_dict_in_generate=True, **options
        )
        weights = sampling_weights(found.logits[0][0], *filters)
        _require_close("sampling probabilities", weights / weights.sum(), found.scores[0][0].softmax(0))


def _fault(comparison: Callable[[Any], None], twin: dict[str, Any]) -> str | None:
    torch.manual_seed(0)
    try:
        comparison(_build(twin))
    except DifferenceError as error:
        return str(error)
    except MemoryError:
        raise
    except Exception as error:  # a release may raise anything
        return f"it fails with our code: {type(error).__name__}: {first_line(error)}"
    return None


def compare(twin: dict[str, Any]) -> release.Verdict:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        step = _fault(_compare_steps, twin)
        return release.Verdict(step, step or _fault(_compare_generation, twin))


if __name__ == "__main__":
    release.comparing = True
    # transformers would prefer these packages' kernels, which do not run on a CPU.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))  # type: ignore[arg-type]
    print(f"\n{json.dumps(compare(json.load(sys.stdin)))}")
