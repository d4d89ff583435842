"""The server's Prometheus metrics."""

import time
from collections.abc import Awaitable, Callable

import prometheus_client as prometheus
from fastapi import Request, Response

from carjax.server.uploads import UploadQueue


class Monitor:
    def __init__(self, queue: UploadQueue) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "carjax_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "carjax_request_seconds", "Time to answer a request.", ["route"], registry=registry
        )
        self.batch_sizes = prometheus.Histogram(
            "carjax_batch_photos",
            "Photos in a batch.",
            buckets=[2**power for power in range(8)],
            registry=registry,
        )
        queued = prometheus.Gauge("carjax_queued_photos", "Not yet answered.", registry=registry)
        queued.set_function(lambda: queue.photos)

    async def measure(
        self, request: Request, answer: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        """Counts and times a request, as middleware."""
        start, status = time.perf_counter(), 500
        try:
            response = await answer(request)
            status = response.status_code
            return response
        finally:
            # By route and not by URL, of which there is no end.
            route = getattr(request.scope.get("route"), "path", "other")
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.perf_counter() - start)

    def report(self) -> Response:
        content = prometheus.generate_latest(self._registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)
