"""The server as a process: its socket, its log, and its end."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from kvdecode import platforms
from kvdecode.errors import RequestError
from kvdecode.llm import LLM
from kvdecode.server.connections import Connection, allow_connections

_log = logging.getLogger("kvdecode.server")

_LAST_WORDS = 3
"""Seconds for cancelled requests to tell their clients."""


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    """A socket that does not listen yet. A port in use shows before the model is loaded."""
    with _explained(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    # asyncio turns Nagle's delay off only where the socket names its protocol.
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind, protocol) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, platforms.REUSE_ADDRESS)
        with _explained(host, port):
            listener.bind(address)
        yield listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(
    app: ASGIApp, llm: LLM, listener: socket.socket, max_queue: int, drain_timeout: float
) -> None:
    """Serve until it is told to stop, and then until the requests in progress have ended."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in (_log.name, "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger("uvicorn.access").addFilter(_without_query)
    host, port = listener.getsockname()[:2]
    with _explained(host, port):
        listener.listen()
    allow_connections(llm.stats().max_batch + max_queue)
    config = uvicorn.Config(
        app,
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        # Longer than clients and proxies keep a connection, so that none is closed under them.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=int(drain_timeout) + _LAST_WORDS,
    )
    # Once it has drained, uvicorn raises the signal again for the handler that it found.
    signal.signal(platforms.STOP_SIGNAL, lambda *_signal: sys.exit())
    _log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    class Draining(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            _log.info("Draining: requests in progress have %g s to end.", drain_timeout)
            events = asyncio.get_running_loop()
            events.call_later(drain_timeout, events.run_in_executor, None, llm.close)
            await super().shutdown(sockets)

    with asyncio.Runner(loop_factory=platforms.server_loop) as runner:
        runner.run(Draining(config).serve([listener]))


def _without_query(record: logging.LogRecord) -> bool:
    """No route reads one, but a client may still put a prompt or a key there."""
    record.args = tuple(a.partition("?")[0] if isinstance(a, str) else a for a in record.args or ())
    return True


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise RequestError(
            f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}. "
            "Choose another with --host or --port."
        ) from None
