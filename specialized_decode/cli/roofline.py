"""`specialized-decode roofline`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..cost.gpus import NAMES
from ..cost.methods.assumed import FORMATS
from ..errors import InputError
from .options import Draft, DraftTokens, Json, Model, PackWeights, parse_draft
from .terminal import say


def _parse_gpu(text: str | None) -> str | tuple[float, float] | None:
    if text is None or "," not in text:
        return text
    try:
        gbps, tflops = map(float, text.split(","))
    except ValueError:
        raise InputError(f"--gpu takes a name, or GB/s and TFLOP/s such as 3350,989, not {text!r}") from None
    return gbps, tflops


def roofline(
    model: Model,
    batch: Annotated[int, typer.Option(min=1, help="Sequences in the step.")] = 1,
    context: Annotated[
        int, typer.Option(min=0, help="Tokens that each sequence holds before the step.")
    ] = 1024,
    prefill: Annotated[
        int, typer.Option(min=0, help="Add this many tokens to each sequence, instead of decoding one.")
    ] = 0,
    verify: Annotated[
        int, typer.Option(min=0, help="Verify this many tokens of each sequence, instead of decoding one.")
    ] = 0,
    draft: Draft = "none",
    draft_tokens: DraftTokens = None,
    pack_weights: PackWeights = False,
    format: Annotated[
        str | None, typer.Option(help=f"Count an unquantized model as one of {', '.join(FORMATS)}.")
    ] = None,
    tp: Annotated[int, typer.Option(min=1, help="Tensor-parallel size.")] = 1,
    pp: Annotated[int, typer.Option(min=1, help="Pipeline-parallel size. The busiest stage is shown.")] = 1,
    kv_dtype: Annotated[
        str | None, typer.Option(help="Of keys and values: fp32, bf16, fp16, fp8 or int8.")
    ] = None,
    state_dtype: Annotated[
        str | None, typer.Option(help="Of the recurrent state of GDN, KDA and Mamba.")
    ] = None,
    conv_dtype: Annotated[str | None, typer.Option(help="Of their conv state.")] = None,
    gpu: Annotated[
        str | None, typer.Option(help=f"{', '.join(NAMES)}; or peak GB/s and TFLOP/s, such as 3350,989.")
    ] = None,
    measured_us: Annotated[
        float | None, typer.Option(help="The step's measured microseconds, for MBU and MFU.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Count a step's or a round's bytes and FLOPs from the config alone."""
    from ..api.roofline import roofline
    from ..tools.checkpoint import weight_files

    result = roofline(
        model,
        batch,
        context,
        tp,
        pp,
        prefill=prefill,
        verify=verify,
        draft=parse_draft(draft, draft_tokens, {"--prefill": prefill, "--verify": verify}),
        draft_tokens=draft_tokens,
        pack_weights=pack_weights,
        format=format,
        kv_dtype=kv_dtype,
        state_dtype=state_dtype,
        conv_dtype=conv_dtype,
        gpu=_parse_gpu(gpu),
        measured_us=measured_us,
    )
    print(json.dumps(result.to_dict()) if as_json else result)
    if Path(model).is_dir():
        count = len(weight_files(Path(model)))
        say(
            f"The headers of {count} weight file{'s' * (count > 1)} match the config."
            if count
            else "No safetensors to check."
        )
