"""Times a graph's nodes with CUPTI, through torch's profiler. Events between the nodes would break their PDL edges."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..dump.records import Dump, Node
from ..errors import UnsupportedError

_REPLAYS = 5


class Activity(NamedTuple):
    start_us: float
    end_us: float
    name: str


def _key(name: str) -> str:
    """The profiler names a copy or a fill by its direction too."""
    return name.split()[0].lower() if name.startswith(("Memcpy", "Memset")) else name


def attach_times(nodes: Sequence[Node], activities: Iterable[Activity], replays: int) -> tuple[Node, ...]:
    """Launches of one kernel start in the order of their nodes. Of the replays, the one of median length is kept."""
    queues = defaultdict[str, deque[Activity]](deque)
    for activity in sorted(activities):
        queues[_key(activity.name)].append(activity)
    timed = [index for index, node in enumerate(nodes) if node.kernel or node.kind in ("memcpy", "memset")]
    keys = [nodes[index].kernel or nodes[index].kind for index in timed]
    for key in dict.fromkeys(keys):
        if len(queues[key]) != keys.count(key) * replays:
            raise UnsupportedError(f"CUPTI saw {len(queues[key])} launches of {key:.60}, not {keys.count(key) * replays}")
    runs = [[queues[key].popleft() for key in keys] for _ in range(replays)]
    run = sorted(runs, key=lambda run: max(each.end_us for each in run) - min(run).start_us)[replays // 2]
    result, origin = list(nodes), min(run).start_us
    for index, (start, end, _) in zip(timed, run, strict=True):
        result[index] = replace(nodes[index], start_us=round(start - origin, 3), end_us=round(end - origin, 3))
    return tuple(result)


def with_times(dump: Dump, replay: Callable[[], object]) -> Dump:
    replay()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(_REPLAYS):
            replay()
        torch.cuda.synchronize()
    on_gpu = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    activities = [Activity(event.time_range.start, event.time_range.end, event.name) for event in on_gpu]
    return replace(dump, nodes=attach_times(dump.nodes, activities, _REPLAYS))
