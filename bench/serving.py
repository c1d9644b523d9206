"""Times `specialized-decode serve` with the openai client on loopback: python -m bench.serving --output FILE.

Its peers are `generate` and, if it is installed, vLLM's offline engine with autotuned prefill kernels. The
weights are random. The tokenizer is a byte-level BPE with Qwen's pattern, trained here on Python's manual.
"""

import contextlib
import importlib.metadata
import importlib.util
import itertools
import json
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import openai
import tokenizers
import transformers
from tokenizers import pre_tokenizers

from . import engines, harness
from .engines import LONG, PROMPT, SHORT

ROUNDS, CLIENT_PROCESSES = 3, 8
CLIENTS, TOKENS_IN, TOKENS_OUT = (1, 8, 32), 1024, 256
CACHED, ARRIVING = 16_000, 32_768

_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Like Qwen3.5's, it opens the reasoning in the last turn, and leaves it out of earlier ones.
_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{{ '' }}"
)
_SENTENCES = " ".join(" ".join(topics.values()).split()).split(". ")
_GREEDY: dict[str, Any] = {"model": "model", "temperature": 0, "extra_body": {"ignore_eos": True}}


def write_checkpoint(name: str, folder: Path) -> Any:
    """Without weights. Gives its tokenizer, in which every token that the model can choose has some text."""
    engines.write_config(name, folder)
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.normalizer, made.decoder = tokenizers.normalizers.NFC(), tokenizers.decoders.ByteLevel()
    split = pre_tokenizers.Split(tokenizers.Regex(_PATTERN), "isolated")
    made.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    trainer = tokenizers.trainers.BpeTrainer(
        show_progress=False, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    made.train_from_iterator(topics.values(), trainer)
    fields, size = json.loads(made.to_str()), transformers.AutoConfig.from_pretrained(folder).vocab_size
    vocabulary = fields["model"]["vocab"]
    vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), size - 4)}
    made = tokenizers.Tokenizer.from_str(json.dumps(fields))
    made.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    made.add_tokens(["<think>", "</think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=made, chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return tokenizer


def prose(tokenizer: Any, tokens: int) -> str:
    """About so many, and new each time."""
    return tokenizer.decode(
        tokenizer(f"{random.random()} " + ". ".join(random.choices(_SENTENCES, k=tokens // 8)))["input_ids"][
            :tokens
        ]
    )


@contextlib.contextmanager
def starting(folder: Path, *options: str) -> Iterator["subprocess.Popen[str]"]:
    line = [sys.executable, "-m", "specialized_decode", "serve", str(folder), "--random-weights", *options]
    line += ["--port", "0", "--served-model-name", "model", "--max-tokens", str(2**17)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def url_of(server: "subprocess.Popen[str]") -> str:
    """Waits until it serves."""
    for line in server.stderr or ():
        print(line, end="", file=sys.stderr)
        if found := re.match(r"Serving .* at (\S+)", line):
            return found[1]
    sys.exit("the server has not started")


@cache
def client_of(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0)


def streamed(url: str, prompt: str, count: int) -> list[float]:
    """When the request was sent, and when each event arrived."""
    options: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}, **_GREEDY}
    began = time.monotonic()
    events: Any = client_of(url).completions.create(prompt=prompt, max_tokens=count, **options)
    arrivals = [(time.monotonic(), each) for each in events]
    if (
        usage := arrivals[-1][1].usage
    ).completion_tokens != count or usage.prompt_tokens_details.cached_tokens:
        sys.exit(f"the server has not done all of the work: {usage}")
    return [began, *(at for at, _ in arrivals)]


def _at_once(url: str, prompts: list[str], start: float) -> list[list[float]]:
    time.sleep(max(0, start - time.monotonic()))
    with ThreadPoolExecutor(len(prompts)) as threads:
        return [*threads.map(lambda prompt: streamed(url, prompt, TOKENS_OUT), prompts)]


def served_seconds(url: str, pool: ProcessPoolExecutor, tokenizer: Any, clients: int) -> float:
    """One process could not read so many streams."""
    prompts = [prose(tokenizer, TOKENS_IN) for _ in range(clients)]
    start = time.monotonic() + 0.05
    shares = [prompts[first::CLIENT_PROCESSES] for first in range(min(clients, CLIENT_PROCESSES))]
    times = [
        each
        for own in [pool.submit(_at_once, url, share, start) for share in shares]
        for each in own.result()
    ]
    return max(map(max, times)) - min(map(min, times))


def served_us_a_token(url: str, tokenizer: Any) -> float:
    long, short = (streamed(url, prose(tokenizer, PROMPT), count) for count in (LONG, SHORT))
    return (long[-1] - long[0] - short[-1] + short[0]) / (LONG - SHORT) * 1e6


def second_turn_ms(url: str, tokenizer: Any) -> float:
    messages: Any = [{"role": "user", "content": prose(tokenizer, CACHED)}]
    create = client_of(url).chat.completions.create
    create(messages=messages, max_tokens=8, **_GREEDY)
    messages += [{"role": role, "content": prose(tokenizer, 48)} for role in ("assistant", "user")]
    began = time.monotonic()
    with create(messages=messages, max_tokens=8, stream=True, **_GREEDY) as events:
        next(events)
        return (time.monotonic() - began) * 1e3


def longest_gap_ms(url: str, pool: ProcessPoolExecutor, tokenizer: Any) -> float:
    messages: Any = [{"role": "user", "content": prose(tokenizer, ARRIVING)}]
    stream = pool.submit(streamed, url, prose(tokenizer, TOKENS_IN), TOKENS_OUT)
    time.sleep(0.15)
    began = time.monotonic()
    client_of(url).chat.completions.create(messages=messages, max_tokens=1, **_GREEDY)
    ended, times = time.monotonic(), stream.result()[1:]
    if not times[0] < began < ended < times[-1]:
        sys.exit("the stream has not spanned the prompt")
    return max(after - before for before, after in itertools.pairwise(times)) * 1e3


_generate: engines.Generate  # of a peer's process


def start_peer(peer: str, name: str, folder: Path) -> None:
    global _generate
    if peer == "generate":
        _generate = engines.ours(name, folder)
    else:
        os.environ.setdefault("VLLM_TRITON_FORCE_FIRST_CONFIG", "0")
        sizes = {"max_num_seqs": max(CLIENTS), "kv_cache_memory_bytes": 2**33}
        _generate = partial(engines.generate_with, engines.vllm_engine(folder, load_format="dummy", **sizes))
    for batch in CLIENTS if peer == "vllm" else (1,):
        peer_seconds(batch, TOKENS_IN, TOKENS_OUT)


def peer_seconds(batch: int, length: int, count: int) -> float:
    return engines.call_seconds(_generate, batch, length, count)


def peer_us_a_token() -> float:
    return engines.us_a_token(_generate, 1)


def in_turn(**ways: Callable[[], float]) -> dict[str, Any]:
    """Each one's median and all its figures, after a first that is not counted."""
    rounds = [{name: round(way(), 1) for name, way in ways.items()} for _ in range(1 + ROUNDS)]
    each = {name: [own[name] for own in rounds] for name in ways}
    return {name: statistics.median(own[1:]) for name, own in each.items()} | {"each": each}


def measure(names: list[str], root: Path) -> dict[str, Any]:
    """The first model gets every measurement, and the others only a stream's time."""
    main, spawn = names[0], multiprocessing.get_context("spawn")
    tokenizer, *_ = (write_checkpoint(name, root / name) for name in names)
    keys = [
        *(("generate", name) for name in names),
        *[("vllm", main)] * bool(importlib.util.find_spec("vllm")),
    ]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(starting(root / name)) for name in names]
        servers.append(stack.enter_context(starting(root / main, "--prefix-cache-gb=0", "--max-sequences=1")))
        peers = stack.enter_context(engines.processes(keys))
        started = [each.submit(start_peer, *key, root / key[1]) for key, each in peers.items()]
        pool = stack.enter_context(ProcessPoolExecutor(CLIENT_PROCESSES, spawn))
        started += [pool.submit(time.sleep, 1) for _ in range(CLIENT_PROCESSES)]
        *urls, uncached = map(url_of, servers)
        [each.result() for each in started]

        def of_peer(peer: str, name: str, work: Callable[..., float], *arguments: int) -> float:
            return peers[peer, name].submit(work, *arguments).result()

        def stream_row(name: str, url: str) -> dict[str, Any]:
            theirs = partial(of_peer, "generate", name, peer_us_a_token)
            return {"model": name} | in_turn(
                generate_us=theirs, served_us=partial(served_us_a_token, url, tokenizer)
            )

        def throughput_row(clients: int) -> dict[str, Any]:
            ways = {
                "served": lambda: clients * TOKENS_OUT / served_seconds(urls[0], pool, tokenizer, clients)
            }
            if ("vllm", main) in peers:
                theirs = partial(of_peer, "vllm", main, peer_seconds, clients, TOKENS_IN, TOKENS_OUT)
                ways["vllm"] = lambda: clients * TOKENS_OUT / theirs()
            return {"clients": clients} | in_turn(**ways)

        hit, miss = (partial(second_turn_ms, url, tokenizer) for url in (urls[0], uncached))
        return {
            "streams": [harness.shown(stream_row(*each)) for each in zip(names, urls, strict=True)],
            "second_turn": harness.shown(in_turn(cached_ms=hit, uncached_ms=miss)),
            "gap": harness.shown(in_turn(ms=partial(longest_gap_ms, urls[0], pool, tokenizer))),
            "tokens_per_second": [harness.shown(throughput_row(clients)) for clients in CLIENTS],
        }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", default=["qwen3.5-4b", "qwen3.5-0.8b"], metavar="PRESET")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        found = measure(options.models, Path(root))
    if importlib.util.find_spec("vllm"):
        found["installed_vllm"] = importlib.metadata.version("vllm")
    harness.write({"served": options.models[0], "cpus": os.cpu_count()} | found, options.output)


if __name__ == "__main__":
    main()
