"""The socket, and uvicorn on it."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from .. import limits
from ..errors import InputError

_SWITCH_INTERVAL = 0.0005  # seconds that the scheduler may have to wait for the interpreter; 0.005 by default


class _Connection(H11Protocol):
    """uvicorn waits for ever for headers that have begun."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look(earlier=object())

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _look(self, earlier: object) -> None:
        """Closes a connection on which no request has run since the last look."""
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and self.cycle is earlier:
            self.transport.close()
        seen = self.cycle if is_idle else object()
        self._timer: asyncio.TimerHandle = self.loop.call_later(limits.BODY_TIME.most, self._look, seen)


def bind(host: str, port: int, stall_seconds: float) -> socket.socket:
    """It does not listen yet. The kernel drops a client that takes no data for `stall_seconds`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * stall_seconds))
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}"
        ) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or Ctrl-C, and then until the running requests have ended. A second Ctrl-C ends them."""
    gc.collect()
    gc.freeze()  # a full collection over torch and transformers would stall every stream
    sys.setswitchinterval(_SWITCH_INTERVAL)
    config = uvicorn.Config(
        app, http=_Connection, lifespan="off", ws="none", log_level="warning", proxy_headers=False
    )
    server = uvicorn.Server(config)
    for each in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again at its end
        signal.signal(each, server.handle_exit)
    try:
        listener.listen(config.backlog)
    except OSError as error:
        raise InputError(f"cannot listen on {url_of(listener)}: {error.strerror}") from None
    on_ready()
    server.run([listener])
