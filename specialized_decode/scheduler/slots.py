"""The scheduler's backend on our own model runner: each sequence has a slot of its cache."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from ..cache.manager import ROUND_ROOM, CacheManager, Swapped
from ..engine import verifying
from ..engine.decode import DecodeStep, Step
from ..engine.model_runner import ModelRunner
from ..engine.round_runner import Pace, RoundRunner
from ..engine.rounds import DraftedStep, Limits, Round
from ..errors import CapacityError, KernelError, first_line
from ..sampler import Sampler
from ..speculative.speculation import Speculation
from . import backend
from .prefix_cache import PrefixCache
from .request import Request, Sequence

S = TypeVar("S", bound=DraftedStep)


@dataclass(eq=False)
class _Place:
    """Where a sequence lies. With a `spare` slot, steps write GDN state to the two in turn."""

    request: Request
    slot: int
    spare: int | None
    settled_at: int | None = None  # a length at which its GDN state lay in `slot`; None if it does now
    sampler: Sampler | None = None  # that holds its parameters
    reserved: int = 0  # the length that it has room for
    logits: Tensor | None = None  # after its prompt, until all of its request's prompts have theirs
    leader: Sequence | None = None  # the first of the equal prompts with which its prefill began
    prefixes: PrefixCache | None = None  # in which its prefill has looked, and to which it adds
    pauses: list[int] = field(default_factory=list)  # the lengths at which that keeps its state


def _limits(sequence: Sequence, drafts: int) -> Limits:
    params = sequence.params
    return Limits(
        sequence.origin + params.max_new_tokens, drafts, params.logprobs, params.stop_token_ids or ()
    )


class SlotBackend:
    """It owns every slot that is open between two sessions."""

    def __init__(self, runner: ModelRunner, prefix_bytes: int = 0) -> None:
        """With `prefix_bytes`, it has a prefix cache of up to that size."""
        self.runner, self.rounds = runner, RoundRunner(runner)
        self.prefixes: PrefixCache | None = None  # made at the first prompt
        self._prefix_bytes, self._prefix_table = prefix_bytes, weakref.ref(runner.tactics)
        self._places: dict[Sequence, _Place] = {}
        # Each one's slots and spares, and its places.
        self._swapped: dict[Request, tuple[list[Swapped], list[_Place]]] = {}
        self._loaded: list[int] = []
        self._rows = 0  # of the plain step that was loaded last

    @property
    def device(self) -> torch.device:
        return self._cache.device

    @property
    def lock(self) -> contextlib.AbstractContextManager[object]:
        return self.runner.lock

    @property
    def binding(self) -> object:
        return self.runner.model

    @property
    def version(self) -> Hashable:
        return self.runner.version

    @property
    def _cache(self) -> CacheManager:
        return self.runner.cache

    def session(self) -> contextlib.AbstractContextManager[None]:
        return self.runner.session(check=False)

    def is_stale(self) -> bool:
        if (rope := self.runner.model.rope) is not None and rope.is_copy:
            with self.session():
                if rope.was_replaced():
                    return True
                rope.refresh()
        return self.runner.is_stale()

    def is_resident(self, request: Request) -> bool:
        return request.sequences[0] in self._places

    def admit(self, request: Request) -> None:
        cache, sequences = self._cache, request.sequences
        if not self._places:
            cache.close_all()  # Ctrl-C may have cut short the end of the last request
        if cache.max_tokens is not None:
            held = sum(max(each.origin + 1, self._length(each)) + 1 for each in self._places)
            needed = sum(each.origin + 1 + each.launched for each in sequences)
            if self._places and held + needed > cache.max_tokens:
                raise CapacityError(f"the running requests leave no room under max_tokens={cache.max_tokens}")
        self.prepare(request, [] if request.exclusive else [each.request for each in self._places.values()])
        cache.regrow([each.origin + each.params.max_new_tokens for each in sequences])
        opened = cache.open(len(sequences))
        try:
            slots = [*opened]
            if request.reversible and cache.has_gdn_state:
                opened += cache.open(len(sequences), cleared=False)
            if request.keeps_pages:
                cache.pinned.update(slots)
            if request in self._swapped:
                for slot, swapped in zip(opened, self._swapped[request][0], strict=True):
                    cache.swap_in(slot, swapped)
            elif request.restore is not None:
                request.restore(slots)
        except BaseException:
            for slot in opened:
                cache.close(slot)
            raise
        spares: list[int | None] = [*opened[len(slots) :]] or [None] * len(slots)
        before = self._swapped.pop(request, ([], []))[1] or [_Place(request, 0, None)] * len(slots)
        for each, slot, spare, old in zip(sequences, slots, spares, before, strict=True):
            self._places[each] = _Place(
                request, slot, spare, old.settled_at, logits=old.logits, leader=old.leader
            )

    def prepare(self, request: Request, others: Collection[Request] = ()) -> None:
        """Plans the steps of the request's batch. `others` has the request of each other sequence in it."""
        self.runner.tactics.for_batch(batch := len(request.sequences) + len(others))
        wishes = defaultdict[tuple[Pace, int, bool], list[Speculation]](list)  # most requests have the same
        for each in dict.fromkeys([request, *(other for other in others if not other.takes_back)]):
            if (own := each.speculation) is not None:
                for pace, wish in ((each.pace, own.wish), (each.given_pace, own.given_wish)):
                    if wish:
                        wishes[pace, wish.most, wish.always].append(own)
        for (pace, most, always), speculations in wishes.items():
            try:
                self.rounds.prepare(batch, pace, most, always=always)
            except (KernelError, torch.OutOfMemoryError) as error:
                for own in speculations:
                    own.stop(first_line(error))

    def preempt(self, request: Request) -> None:
        """Its spares go along, so its latest step can still be taken back."""
        places = [self._places[each] for each in request.sequences]
        slots = [place.slot for place in places] + [
            place.spare for place in places if place.spare is not None
        ]
        swapped = [*map(self._cache.swap_out, slots)]
        self.release(request)
        self._swapped[request] = swapped, places

    def release(self, request: Request) -> None:
        self._swapped.pop(request, None)
        places = [self._places.pop(each) for each in request.sequences if each in self._places]
        for slot in (each for place in places for each in (place.slot, place.spare) if each is not None):
            self._cache.close(slot)
        self._rows = self._rows if self._places else 0

    def drop_prefixes(self) -> bool:
        """Prompts that have begun add nothing to the next."""
        dropped, self.prefixes = self.prefixes, None
        if dropped is None or not dropped.nbytes:
            return False
        dropped.clear()
        return True

    def settled(self, request: Request) -> list[int]:
        """The request's slots, with its GDN state in them, where all but a decode step look for it."""
        places = [self._places[each] for each in request.sequences]
        for place in places:
            if (held := self._state_slots(place)[0]) != place.slot:
                self._cache.copy_gdn_state(held, place.slot)
            place.settled_at = None
        return [place.slot for place in places]

    def prefill(self, requests: list[Request], budget: float) -> None:
        """Equal prompts are computed once, and share their pages.

        None joins a prefill that has begun, since the weights may have changed before it arrived.
        """
        if self._prefix_table() is not self.runner.tactics:  # the model has been bound or packed again
            self._prefix_table = weakref.ref(self.runner.tactics)
            self.drop_prefixes()
        equals = defaultdict[Hashable, list[Sequence]](list)
        for request in requests:
            for each in (each for each in request.sequences if self._places[each].logits is None):
                key = each if request.restore else (each.prompt_key, request.keeps_pages)
                equals[self._places[each].leader or key].append(each)
        pieces, complete = dict[Sequence, list[int]](), list[list[Sequence]]()
        for group in equals.values():
            if budget <= 0:
                break
            for place in map(self._places.__getitem__, group):
                place.leader = place.leader or group[0]
            rest = self._rest(each := group[0])
            pieces[each] = rest[: int(min(len(rest), budget))]
            budget -= len(pieces[each])
            if self._length(each) + len(pieces[each]) > each.origin:
                complete.append(group)
        if pieces:
            slots = [self._places[each].slot for each in pieces]
            unfinished = {*slots} - {self._places[first].slot for first, *_ in complete}
            logits = self.runner.prefill(slots, [*pieces.values()], unfinished)
            self._share([*zip(complete, logits, strict=True)])
            for each in pieces:
                if (place := self._places[each]).prefixes and place.prefixes is self.prefixes:
                    place.prefixes.keep(place.slot, each, place.pauses)
        for request in requests:
            places = [self._places[each] for each in request.sequences]
            if len(rows := [place.logits for place in places if place.logits is not None]) == len(places):
                request.logits = torch.stack(rows) if len(rows) > 1 else rows[0][None]
                for place in places:
                    place.logits = None

    def _rest(self, sequence: Sequence) -> list[int]:
        """What is left of a prompt, up to its next pause. At its start, the prefix cache is asked."""
        place = self._places[sequence]
        if self._prefix_bytes and not self._length(sequence) and not place.request.exclusive:
            place.prefixes = self.prefixes = self.prefixes or PrefixCache(self._cache, self._prefix_bytes)
            place.pauses = place.prefixes.resume(place.slot, sequence)
            sequence.cached = self._length(sequence)
        length = self._length(sequence)
        end = next((pause for pause in place.pauses if pause > length), sequence.origin + 1)
        return sequence.prompt[length - sequence.origin - 1 :][: end - length]

    def _share(self, complete: list[tuple[list[Sequence], Tensor]]) -> None:
        """Of each group of equal prompts, the first has been run, and has given these logits."""
        twins = dict[Sequence, _Place]()
        for (first, *others), logits in complete:
            self._places[first].logits = logits
            twins |= dict.fromkeys(others, self._places[first])
        if sources := {self._places[each].slot: source.slot for each, source in twins.items()}:
            with self._cache.all_or_nothing([*sources]):
                self._cache.copy(sources)
        for each, source in twins.items():
            self._places[each].logits = source.logits

    def reserve(self, requests: list[Request]) -> None:
        """A pool without a limit is reserved far ahead, so that it seldom grows, which costs a capture."""
        cache, more = self._cache, dict[_Place, int]()
        for request in requests:
            for each in request.running:
                if (place := self._places[each]).reserved <= cache.lengths[place.slot]:
                    more[place] = max(1, min(backend.STRETCH, each.left)) if cache.max_tokens is None else 1
        if more:
            spare = ROUND_ROOM if cache.drafter or any(each.speculation for each in requests) else 0
            cache.reserve({place.slot: count for place, count in more.items()}, spare)
            for place, count in more.items():
                place.reserved = cache.lengths[place.slot] + count

    def sampling(self, sequences: list[Sequence]) -> tuple[Sampler, list[int]]:
        sampler, places = self.runner.sampler(), [self._places[each] for each in sequences]
        for each, place in zip(sequences, places, strict=True):
            if place.sampler is not sampler:
                masked = each.constraint is not None
                sampler.load(place.slot, each.params, each.origin, each.context, each.tokens, masked=masked)
                place.sampler = sampler
            if each.constraint:
                sampler.allow(place.slot, each.constraint(each.tokens))
        return sampler, [place.slot for place in places]

    def round_costs(self, requests: list[Request], pace: Pace) -> Mapping[int, float] | None:
        cache, sequences = self._cache, [each for request in requests for each in request.running]
        if cache.max_tokens is not None:
            ahead = sum(min(ROUND_ROOM, each.left) for each in self._places)
            if sum(cache.lengths.values()) + ahead > cache.max_tokens:
                return None
        return self.rounds.costs(len(sequences), pace)

    def load(self, requests: list[Request], drafts: backend.Drafts) -> DecodeStep:
        if drafts.depth:
            self._cache.set_drafts_aside()
            return self._load_drafting(Round, requests, drafts)
        sequences = [each for request in requests for each in request.running]
        places = [self._places[each] for each in sequences]
        if sampling := any(request.needs_sampler for request in requests):
            self.sampling(sequences)
        alternating = any(place.spare is not None for place in places)
        self._rows = self.runner.tactics.rows_to_run(len(places), self._rows)
        step = self.runner.prepare(self._rows, sampling=sampling, alternating=alternating)
        self._loaded = [place.slot for place in places]
        state_slots = [*map(self._state_slots, places)] if alternating else []
        step.load(self._loaded, [each.tokens[-1] for each in sequences], state_slots)
        return step

    def _load_drafting(self, kind: type[S], requests: list[Request], drafts: backend.Drafts) -> S:
        rows = [(request, each) for request in requests for each in request.running]
        for request in requests:
            self.settled(request)
        if sampling := any(request.needs_sampler for request in requests):
            self.sampling([each for _, each in rows])
        step = self.rounds.step(
            kind, len(rows), drafts.depth, sampling=sampling, given=drafts.given is not None
        )
        self._loaded = [self._places[each].slot for _, each in rows]
        limits = [_limits(each, drafts.count_for(request, each)) for request, each in rows]
        given = [] if drafts.given is None else [drafts.given.get(each, []) for _, each in rows]
        step.load_sequences(self._loaded, [each.tokens[-1] for _, each in rows], limits, given)
        return step

    def lengthen(self, more: Mapping[Sequence, int]) -> None:
        for each in more.keys() & self._places.keys():
            self._cache.lengths[self._places[each].slot] += more[each]

    def advance(self, step: Step) -> Tensor:
        assert isinstance(step, DecodeStep)
        return self.runner.advance(step, self._loaded)

    def verify(self, request: Request, drafts: backend.Drafts) -> tuple[DecodeStep, list[int], Tensor]:
        (sequence,), step = request.sequences, self._load_drafting(DraftedStep, [request], drafts)
        count = min(drafts.count_for(request, sequence), sequence.left - 1)
        logits = verifying.run(self.runner, step, self._loaded, [1 + count])[0]
        return step, [sequence.tokens[-1], *step.drafts[:count, 0].tolist()], logits

    def accept(self, request: Request, count: int) -> None:
        verifying.accept(self.runner, self.settled(request), [count])
        self._forget_counts(*request.sequences)

    def may_queue(self, step: Step) -> bool:
        """A hook would see it, and dynamic rope's module would remember it."""
        model = self.runner.model
        if model.rope is not None and model.rope.is_dynamic and max(step.positions) >= model.rope.fixed_until:
            return False
        return not model.calls or (isinstance(step, DecodeStep) and step.captured)

    def take_back(self, request: Request, steps: dict[Sequence, int]) -> None:
        for each, count in steps.items():
            assert count == 1 or not request.reversible, "a spare slot holds only the state before"
            self._cache.lengths[self._places[each].slot] -= count
            self._forget_counts(each)

    def _forget_counts(self, sequence: Sequence) -> None:
        """The sampler's counts of its tokens are not those of the sequence."""
        if sequence.params.has_penalty:
            self._places[sequence].sampler = None

    def _length(self, sequence: Sequence) -> int:
        return self._cache.lengths[self._places[sequence].slot]

    def _state_slots(self, place: _Place) -> tuple[int, int]:
        """The slot that holds the GDN state, and the one that the next step writes it to."""
        if place.spare is None:
            return place.slot, place.slot
        length = self._cache.lengths[place.slot]
        place.settled_at = length if place.settled_at is None else place.settled_at
        return (place.spare, place.slot) if (length - place.settled_at) % 2 else (place.slot, place.spare)
