"""Gives all ranks of a process group one plan, or leaves all of them stock.

They talk through the group's store, not through collectives: a rank that lacks the plug-in, or has died,
would hang those, or answer them with the engine's next message. The verdict is a single key that the first
writer sets for all.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed import HashStore, PrefixStore  # type: ignore[attr-defined]  # public, but in no __all__

from ...errors import UnsupportedError, first_line

ARRIVAL_S = 300.0  # ranks may load their weights at different speeds
WORK_S = 1800.0
_AGREED = b"agreed"
_rounds: defaultdict[Any, "itertools.count[int]"] = defaultdict(
    itertools.count
)  # a draft model is a second one


class _Decided(Exception):
    pass


def agree(
    group: Any,
    describe: Callable[[], bytes],
    plan: Callable[[Sequence[bytes]], bytes],
    prepare: Callable[[bytes], None],
) -> None:
    """Every rank `describe`s itself, the first one makes a `plan` for all, and every rank `prepare`s it.

    Returns on every rank, or raises the same `UnsupportedError` on each. Without a group there is one rank.
    """
    store: Any
    if group is None or group.size() == 1:
        store, rank, size = HashStore(), 0, 1
    else:
        name = f"specialized-decode/{next(_rounds[group])}"
        store, rank, size = PrefixStore(name, group.get_group_store()), group.rank(), group.size()

    def gather(what: str, ranks: range, limit: float) -> list[bytes]:
        deadline = time.monotonic() + limit
        while absent := [each for each in ranks if not store.check([f"{what}/{each}"])]:
            if store.check(["verdict"]):
                raise _Decided
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"rank {absent[0]} gave no {what} in {limit:.0f} s; is SPECIALIZED_DECODE set for it?"
                )
            time.sleep(0.02)
        return [store.get(f"{what}/{each}") for each in ranks]

    verdict = _AGREED
    try:
        store.set(f"description/{rank}", describe())
        descriptions = gather("description", range(size), ARRIVAL_S)
        if rank == 0 and not store.check(["verdict"]):
            store.set("plan/0", plan(descriptions))
        prepare(*gather("plan", range(1), WORK_S))
        store.set(f"answer/{rank}", "ready")
        gather("answer", range(size), WORK_S)
    except _Decided:
        pass
    except Exception as error:  # whatever it is, the others must hear of it
        verdict = (first_line(error) if size == 1 else f"on rank {rank}: {first_line(error)}").encode(
            errors="replace"
        )
    verdict = store.compare_set("verdict", "", verdict)
    if verdict != _AGREED:
        raise UnsupportedError(verdict.decode())
