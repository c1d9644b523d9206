"""Keeps out web pages, and whoever lacks the key, before a request's body is read."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .refusals import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    takes_any_host: bool = False  # in the Host header, although there is no key


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(Headers(scope=scope), scope["path"])
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> None:
        """A page can have its own name resolve to this machine, so without a key the Host must be ours."""
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "this server takes no request from a web page")
        if (key := self._access.api_key) is None:
            host = re.sub(r":[0-9]*\Z", "", headers.get("host", "")).strip("[]")
            if not (self._access.takes_any_host or is_loopback(host)):
                raise ApiError(403, "without an API key, the Host header must be localhost or its address")
        elif path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (
                hmac.compare_digest(given.encode("latin-1"), key.encode()) and scheme.lower() == "bearer"
            ):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
