"""Requests by urllib and `requests`. Rank 0 sends each, and all ranks read its response."""

from __future__ import annotations

import http.client
import io
import types
import urllib.request
from typing import Any, Callable

import mxnet as mx
import wrapt

from kvstore_hvd.hooks import Method
from kvstore_hvd.split.effects import folders, meetings, roles
from kvstore_hvd.split.effects.relays import relayed
from kvstore_hvd.split.effects.replacing import replace


def install() -> None:
    # These only fetch a file, whose bytes the other ranks need not see.
    replace(mx.test_utils, "download")(folders.as_a_whole)
    replace(mx.gluon.utils, "download")(folders.as_a_whole)

    @replace(urllib.request.AbstractHTTPHandler, "do_open")
    def do_open(original: Method, handler: Any, kind: Any, request: Any, **kwargs: Any) -> Any:
        """Only rank 0 sends a request."""
        if not roles.is_together():
            return original(handler, kind, request, **kwargs)
        response = _fetch(request.get_method(), lambda: original(handler, kind, request, **kwargs))
        vars(response).update(url=request.get_full_url(), msg=response.reason)
        return response

    wrapt.register_post_import_hook(_adapt_requests, "requests.adapters")


def _adapt_requests(adapters: types.ModuleType) -> None:
    import urllib3

    @replace(adapters.HTTPAdapter, "send")
    def send(original: Method, adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        """Only rank 0 sends a request."""
        if not roles.is_together():
            return original(adapter, request, *args, **kwargs)
        response = _fetch(request.method, lambda: original(adapter, request, *args, **kwargs).raw)
        raw = urllib3.HTTPResponse(
            body=response,
            headers=urllib3.response.HTTPHeaderDict(response.getheaders()),
            status=response.status,
            reason=response.reason,
            version=response.version,
            preload_content=False,
            decode_content=False,
            original_response=response,
            request_method=request.method,
        )
        return adapter.build_response(request, raw)


def _fetch(method: str, send: Callable[[], Any]) -> http.client.HTTPResponse:
    """Every rank parses rank 0's response again, as if from a socket of its own."""
    sent = []

    def head() -> bytes:
        sent.append(response := send())
        lines = [f"HTTP/1.1 {response.status} {response.reason}"]
        # The body that rank 0 reads has had its chunks joined.
        for name, value in response.headers.items():
            if name.lower() != "transfer-encoding":
                lines.append(f"{name}: {value}")
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    start = meetings.call("a request", head)
    stream = relayed("a response", sent[0] if sent else io.BytesIO(), start)
    socket: Any = types.SimpleNamespace(makefile=lambda _: stream)
    response = http.client.HTTPResponse(socket, method=method)
    response.begin()
    return response
