"""ASGI middleware that asks for the API key on every route, and fills in defaults for chat requests.

vLLM's own key leaves /tokenize and /invocations open, and transformers' server has none. vLLM may run under another
Python, which is given a copy of this file, so it imports only the standard library.
"""

import json
import os
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# Names a JSON file with the `key`, and the `defaults` of chat requests.
SETTINGS_VARIABLE = "FTPIPE_GUARD_SETTINGS"
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
# A request with one of these says for itself what form its answer has.
_OWN_FORMS = ("response_format", "tools")
_REFUSAL = b'{"error": {"message": "Invalid API key. ftpipe serve printed the right one.", "code": 401}}'


class Guard:
    def __init__(self, app: Callable[[Any, Receive, Send], Awaitable[None]]) -> None:
        settings = json.loads(Path(os.environ[SETTINGS_VARIABLE]).read_bytes())
        self._app, self._authorization, self._defaults = app, f"Bearer {settings['key']}".encode(), settings["defaults"]

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_allowed(scope):
            if self._defaults and scope.get("path") == "/v1/chat/completions":
                receive = await self._with_defaults(receive)
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})
        else:
            await send({"type": "websocket.close"})

    def _is_allowed(self, scope: Any) -> bool:
        # A load balancer sends no key, and neither does a browser when it asks whether it may send a request.
        if scope["path"] == "/health" or scope.get("method") == "OPTIONS":
            return True
        return secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._authorization)

    async def _with_defaults(self, receive: Receive) -> Receive:
        """Read a request's body, and return a `receive` that gives it again with the defaults in it."""
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        body = b"".join(each.get("body", b"") for each in messages)
        # The server explains a malformed request itself.
        with suppress(ValueError, AttributeError):
            if not any(map((request := json.loads(body)).get, _OWN_FORMS)):
                body = json.dumps(self._defaults | request).encode()
        unread = [{"type": "http.request", "body": body}]

        async def again() -> Any:
            return unread.pop() if unread else await receive()

        return again
