"""The GPU memory that a quantized checkpoint takes: python -m bench.loading --output FILE.

A preset with random codes is saved, and a new process loads it and generates. The figures are the peaks of
what torch has reserved, so they count its fragmentation too.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.tools.loading import load_model
from specialized_decode.tools.random_weights import FORMATS

from . import harness

PROMPT = 1024


def peaks(folder: str) -> dict[str, Any]:
    """In MB. The first call plans, which takes memory for a while; the second is any later one."""

    def peak() -> int:
        reserved = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return round(reserved / 1e6)

    model: Any = sd.load(folder)
    found: dict[str, Any] = {"loading_mb": peak()}
    ids = torch.randint(1000, (1, PROMPT), device=model.device)
    for name in ("first_call_mb", "later_call_mb"):
        model.generate(ids, max_new_tokens=8, eos_token_id=None)
        assert sd.report(model).to_dict()["calls"][-1]["path"] == "planned"
        found[name] = peak()
    modules = sd.report(model).to_dict()["modules"]
    return found | {"tactics": sorted({each["tactics"][1].partition("(")[0] for each in modules})}


def measure(name: str, weight_format: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model: Any = load_model(name, harness.gpu(), random_weights=True, weight_format=weight_format)
        model.save_pretrained(folder)
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(peaks, folder).result()
    return harness.shown({"model": name, "format": weight_format, "file_mb": round(size / 1e6), **found})


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="qwen3.5-4b", metavar="PRESET")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    options = parser.parse_args()
    harness.write({"runs": [measure(options.model, each) for each in options.formats]}, options.output)


if __name__ == "__main__":
    main()
