"""What /metrics gives Prometheus."""

import time
from collections.abc import Callable

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .generation import Generation
from .served import Served

_PREFIX = "specialized_decode"
_SECONDS = [0.002 * 2**power for power in range(18)]


class Metrics:
    def __init__(self, served: Served) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, _PREFIX, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), _PREFIX, registry=registry, buckets=_SECONDS)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, (), _PREFIX, registry=registry).set_function(read)

        self.requests = counter("requests", "Requests that have ended; 499 is a client that left.", "status")
        self._prompt = counter("prompt_tokens", "Tokens of prompts.")
        self._cached = counter("cached_tokens", "Tokens of prompts that came from the prefix cache.")
        self._generated = counter("generation_tokens", "New tokens.")
        self._first = histogram("time_to_first_token_seconds", "From a request's arrival.")
        self._whole = histogram("request_duration_seconds", "Of requests that generate.")
        scheduler, device = served.scheduler, served.model.device
        backend, cache = scheduler._backend, scheduler._runner.cache

        def waiting() -> int:
            return max(0, len(scheduler._background.handles) - len(cache.lengths))

        gauge("sequences_running", "Sequences that hold a slot.", lambda: len(cache.lengths))
        gauge("sequences_waiting", "Sequences that wait for one.", waiting)
        gauge("pages", "Pages of the KV cache.", lambda: cache.page_counts[0])
        gauge("pages_free", "Pages that nothing holds.", lambda: cache.page_counts[1])
        gauge("pages_cached", "Pages that the prefix cache holds.", lambda: cache.page_counts[2])
        gauge("prefix_cache_bytes", "Its pages and states.", lambda: getattr(backend.prefixes, "nbytes", 0))
        if device.type == "cuda":
            gauge("gpu_allocated_bytes", "In tensors.", lambda: torch.cuda.memory_allocated(device))
            gauge("gpu_reserved_bytes", "Held by torch.", lambda: torch.cuda.memory_reserved(device))

    def count(self, generation: Generation, arrived_at: float) -> None:
        if generation.first_token_at is not None:
            usage = generation.usage()
            self._prompt.inc(usage["prompt_tokens"])
            self._cached.inc(usage["prompt_tokens_details"]["cached_tokens"])
            self._generated.inc(usage["completion_tokens"])
            self._first.observe(generation.first_token_at - arrived_at)
            self._whole.observe(time.monotonic() - arrived_at)
