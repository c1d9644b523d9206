"""Decides which of its drafts one call of `generate` can have, and says why not."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from ...errors import KernelError, UnsupportedError, first_line
from ...sampling_params import SamplingParams
from ...scheduler.request import Request
from ...speculative.policy import Wish
from ...speculative.speculation import Speculation
from ..token_ids import checked_tokens
from .drafting import Drafting
from .own_batch import OwnBatch


class CallDrafts:
    """Sets the request's `speculation`. It is made inside a session, before the steps are planned."""

    def __init__(
        self, batch: OwnBatch, request: Request, ids: Tensor, wish: Wish | None, drafting: Drafting | None
    ) -> None:
        self._request, self._drafting, self._share = request, None, 0.0
        self.reason = None if drafting or not batch.runner.no_drafter else str(batch.runner.no_drafter)
        if (wish or drafting) and request.takes_back and len(request.sequences) > 1:
            self.reason = "it is a batch, and code on the CPU sees each token"
            return
        if wish:
            with self._noting():
                batch.check_drafter()
                request.speculation = Speculation(wish)
        if drafting:
            with self._noting():
                self._prompts = _prompts(batch, ids, drafting)
                self._share = drafting.plan(batch.backend, request.given_pace)
                self._drafting = drafting
                request.speculation = request.speculation or Speculation()
                request.speculation.given_wish, self.reason = drafting.wish, None

    @contextlib.contextmanager
    def proposing(self, params: SamplingParams) -> Iterator[None]:
        """Around the request's steps."""
        with contextlib.ExitStack() as stack:
            if self._drafting and (speculation := self._request.speculation):
                wish, speculation.given_wish = speculation.given_wish, None
                with self._noting():
                    proposers = self._drafting.proposers(self._prompts, params, self._share)
                    speculation.proposers, speculation.given_wish = stack.enter_context(proposers), wish
            yield

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (KernelError, UnsupportedError) as error:
            self.reason = first_line(error)


def _prompts(batch: OwnBatch, ids: Tensor, drafting: Drafting) -> list[list[int]]:
    """Each row's whole text, without padding."""
    if batch.rows_interact:
        raise UnsupportedError("the model changed during the call")
    if batch.prompt.by_host or ids.shape != batch.prompt.kept.shape:
        raise UnsupportedError("lookup and assistants need the whole prompt as ids, and our own prefill")
    if drafting.assistant and len(ids) > 1:
        raise UnsupportedError("an assistant serves no batch")
    rows = zip(ids.cpu(), batch.prompt.kept, strict=True)
    return [checked_tokens(row[kept], "input_ids", batch.vocabulary) for row, kept in rows]
