"""Runs `transformers serve` behind an API key.

That server takes no middleware. So it listens on a Unix socket, which a browser cannot reach, and a guarded proxy
takes its place on the port.
"""

import socket as sockets
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import httpx
import typer
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from transformers.cli.serve import Serve

from ftpipe.exporters.servers.guard import Guard


def proxy_to(path: str) -> Starlette:
    transport = httpx.AsyncHTTPTransport(uds=path, limits=httpx.Limits())

    async def forward(request: Request) -> Response:
        url = httpx.URL("http://server", path=request.url.path, query=request.url.query.encode())
        forwarded = httpx.Request(request.method, url, headers=request.headers.raw, content=request.stream())
        answer = await transport.handle_async_request(forwarded)
        # The proxy writes these itself.
        headers = {name: value for name, value in answer.headers.items() if name not in ("date", "server")}
        return StreamingResponse(answer.aiter_raw(), answer.status_code, headers, None, BackgroundTask(answer.aclose))

    return Starlette(routes=[Route("/{path:path}", forward, methods=["GET", "POST", "OPTIONS"])])


class GuardedServe(Serve):
    def run(self, socket: sockets.socket | None = None, engine_connection: Any = None) -> None:
        with TemporaryDirectory(dir=".") as folder, sockets.socket(sockets.AF_UNIX) as private:
            # A relative path, since a socket's may have only about 100 bytes.
            path = str(Path(Path(folder).name, "socket"))
            private.bind(path)
            private.listen()
            proxy = uvicorn.Server(uvicorn.Config(Guard(proxy_to(path)), self.host, self.port, access_log=False))
            Thread(target=proxy.run, args=([socket] if socket else None,), daemon=True).start()
            super().run(private, engine_connection)


if __name__ == "__main__":
    typer.run(GuardedServe)
