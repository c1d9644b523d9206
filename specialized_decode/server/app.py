"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from ..text.templates import Json
from .answers import Answer, ChatAnswer, CompletionAnswer, event
from .exchange import LEFT, Exchange, Queue
from .generation import Generation
from .guard import Access, Guard
from .jobs import Job, chat_job, completion_job
from .metrics import Metrics
from .protocol import ChatBody, CompletionBody, Generating, ScoreBody
from .refusals import ApiError, as_json
from .scores import scores
from .served import Served


class _Routes:
    """The event loop only moves text. Templates, grammars and the scheduler's lock get threads."""

    def __init__(self, served: Served, max_queue: int) -> None:
        self._served, self._queue = served, Queue(served.max_sequences + max_queue)
        self._metrics, self._created = Metrics(served), int(time.time())
        # With threads of their own, slow requests hold up neither /health nor those that are ready.
        self._preparing, self._scoring = ThreadPoolExecutor(4), ThreadPoolExecutor(1)

    async def exchange(self, request: Request) -> AsyncIterator[Exchange]:
        """FastAPI resumes this after the response's last byte."""
        exchange = Exchange(request, self._queue)
        try:
            yield exchange
        finally:
            exchange.close()
            self._metrics.requests.labels(exchange.status).inc()

    async def answer(self, exchange: Exchange, work: Callable[[], Awaitable[Response]]) -> Response:
        try:
            self._served.check_health()
            return await work()
        except Exception as error:
            return (await self._refusal(exchange, error)).response()

    async def generate(
        self, exchange: Exchange, kind: type[Generating], job_of: Callable[..., Job], form: type[Answer]
    ) -> Response:
        body = await exchange.read(kind)
        self._check_model(body.model)
        job = await asyncio.wrap_future(self._preparing.submit(job_of, self._served, body))
        exchange.check_present()
        exchange.take(len(job.prompts) * body.n)
        generation = Generation()
        exchange.on_end += [partial(self._metrics.count, generation, exchange.arrived_at), generation.cancel]
        await asyncio.to_thread(generation.start, self._served, job)
        answer = form(self._served, job, generation)
        if body.stream:
            events, headers = self._events(exchange, answer), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        whole = await answer.whole()
        exchange.check_present()
        return as_json(whole)

    async def score(self, exchange: Exchange) -> Response:
        def work() -> Json:
            exchange.check_present()
            self._served.scorer.advance = lambda items: exchange.check_present()
            return scores(self._served, body)

        body = await exchange.read(ScoreBody)
        self._check_model(body.model)
        return as_json(await asyncio.wrap_future(self._scoring.submit(work)))

    async def models(self) -> Response:
        return as_json({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return as_json(self._card())

    async def health(self) -> Response:
        await asyncio.to_thread(self._served.probe)
        self._served.check_health()
        return as_json({"status": "ok"})

    async def metrics(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _events(self, exchange: Exchange, answer: Answer) -> AsyncIterator[str]:
        exchange.status = LEFT  # until the last event is out
        try:
            async for each in answer.events():
                yield each
            exchange.status = LEFT if exchange.has_left else 200
        except Exception as error:
            yield event((await self._refusal(exchange, error)).body())

    async def _refusal(self, exchange: Exchange, error: Exception) -> ApiError:
        if (refusal := ApiError.of(error)).status == 500:
            await asyncio.to_thread(self._served.probe)
        exchange.status = refusal.status
        return refusal

    def _card(self) -> Json:
        card = {"id": self._served.name, "object": "model", "created": self._created}
        return card | {"owned_by": "specialized-decode", "max_model_len": self._served.context}

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._served.name):
            message = f"there is no model {name!r:.80}; this server has {self._served.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")


def build_app(served: Served, access: Access, max_queue: int) -> FastAPI:
    routes, app = _Routes(served, max_queue), FastAPI(openapi_url=None, redirect_slashes=False)

    def post(path: str, work: Callable[..., Awaitable[Response]], *arguments: Any) -> None:
        async def endpoint(exchange: Annotated[Exchange, Depends(routes.exchange)]) -> Response:
            return await routes.answer(exchange, partial(work, exchange, *arguments))

        app.post(path)(endpoint)

    async def refuse(request: Request, error: Exception) -> Response:
        return ApiError.of(error).response()

    post("/v1/chat/completions", routes.generate, ChatBody, chat_job, ChatAnswer)
    post("/v1/completions", routes.generate, CompletionBody, completion_job, CompletionAnswer)
    post("/v1/score", routes.score)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    return app
