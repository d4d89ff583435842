"""Takes a port, and serves a predictor on it until a signal comes."""

import logging
import signal
import socket

import uvicorn
from fastapi import FastAPI

from carjax.errors import CarjaxError
from carjax.server.access import Access

log = logging.getLogger(__name__)

# After SIGTERM, a client that trickles its upload cannot hold the server for longer than this.
SHUTDOWN_SECONDS = 300


def bind(host: str, port: int, access: Access) -> socket.socket:
    """Returns a socket that has its address, but refuses connections until `serve` takes it.

    So a wrong address is reported before the model is loaded, which may take minutes.
    """
    if not 0 <= port < 2**16:
        raise CarjaxError(f"A port is a number from 0 to 65535, unlike {port}.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4 first.
        access.check_address(str(address[0]))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise CarjaxError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    return listener


def serve(app: FastAPI, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests in flight."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS)
    server = uvicorn.Server(config)
    # Uvicorn raises the signal again when it has stopped, which would end with a failing status.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, server.handle_exit)
    host, port = listener.getsockname()[:2]
    listener.listen()
    log.info("Serving at http://%s:%d/ until Ctrl-C.", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
