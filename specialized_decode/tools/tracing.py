"""Times a graph's nodes with CUPTI, through torch's profiler.

Events between the nodes would break their PDL edges.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..dump.records import Dump, Node
from ..errors import warn

_REPLAYS = 5
RUNS = 1 + _REPLAYS  # that `with_times` makes


class Activity(NamedTuple):
    start_us: float
    end_us: float
    name: str


def _key(name: str) -> str:
    """The name by which a traced launch is matched with a node.

    A copy or a fill is reported with its direction, or as one of the driver's kernels, such as memcpy32_post.
    """
    return name[:6].lower() if name[:6].lower() in ("memcpy", "memset") else name


def attach_times(nodes: Sequence[Node], activities: Iterable[Activity], replays: int) -> tuple[Node, ...]:
    """Gives a dump's nodes their times from a trace.

    Launches of one kernel start in the order of their nodes.

    Of the replays, the one of median length is kept.

    Nodes whose launches cannot be told apart stay untimed, with a warning.
    """
    queues = defaultdict[str, deque[Activity]](deque)
    for activity in sorted(activities):
        queues[_key(activity.name)].append(activity)
    seen = {key: len(queue) for key, queue in queues.items()}
    names = {
        i: _key(node.kernel or node.kind)
        for i, node in enumerate(nodes)
        if node.kernel or node.kind in ("memcpy", "memset")
    }
    expected = Counter([*names.values()] * replays)
    timed = [index for index, key in names.items() if seen.get(key) == expected[key]]
    if len(timed) < len(names):
        key = next(key for key in expected if seen.get(key) != expected[key])
        others = "".join(f"; it saw {name:.60}" for name in sorted(seen.keys() - expected.keys())[:3])
        cause = f"CUPTI saw {seen.get(key, 0)} of {expected[key]} launches of {key:.60}{others}"
        warn(
            f"{len(names) - len(timed)} nodes have no time: "
            f"{cause if seen else 'is another profiler attached?'}"
        )
    if not timed:
        return tuple(nodes)
    keys = [names[index] for index in timed]
    runs = [[queues[key].popleft() for key in keys] for _ in range(replays)]
    run = sorted(runs, key=lambda run: max(each.end_us for each in run) - min(run).start_us)[replays // 2]
    result, origin = list(nodes), min(run).start_us
    for index, (start, end, _) in zip(timed, run, strict=True):
        result[index] = replace(
            nodes[index], start_us=round(start - origin, 3), end_us=round(end - origin, 3)
        )
    return tuple(result)


def with_times(dump: Dump, replay: Callable[[], object]) -> Dump:
    replay()
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        for _ in range(_REPLAYS):
            replay()
        torch.cuda.synchronize()
    on_gpu = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    activities = [Activity(event.time_range.start, event.time_range.end, event.name) for event in on_gpu]
    return replace(dump, nodes=attach_times(dump.nodes, activities, _REPLAYS))
