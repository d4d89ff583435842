"""The `serve` command."""

import os
from argparse import Namespace

from carjax.cli.photos import load_predictor
from carjax.errors import CarjaxError
from carjax.server import serving
from carjax.server.access import Access
from carjax.server.app import create_app


def serve(arguments: Namespace) -> None:
    if arguments.gallery and not arguments.gallery.is_dir():
        raise CarjaxError(f"--gallery {arguments.gallery} is not a folder.")
    if arguments.queue_size < 2:
        raise CarjaxError("--queue-size is a number of photos, and at least 2.")
    token = (os.environ.get("CARJAX_TOKEN") or None) if arguments.token is None else arguments.token
    access = Access(token, public=arguments.no_token)
    with serving.bind(arguments.host, arguments.port, access) as listener:
        predictor = load_predictor(arguments)
        options = arguments.gallery, arguments.detect, arguments.queue_size
        serving.serve(create_app(predictor, access, *options), listener)
