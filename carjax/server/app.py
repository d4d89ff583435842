"""The routes. Their docstrings are what the OpenAPI page shows."""

import json
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

import carjax
from carjax.errors import CarjaxError
from carjax.inference.inputs import Photos
from carjax.inference.predictor import Predictor
from carjax.server.access import Access
from carjax.server.monitoring import Monitor
from carjax.server.service import Service
from carjax.server.uploads import UploadQueue, with_lingering_close

PAGE = Path(__file__).parent / "page"
PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src blob: data:"}

# The routes read their bodies themselves, to refuse one early, so FastAPI cannot infer this.
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
_BODIES = {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}}
TAKES_PHOTOS: dict[str, Any] = {
    "openapi_extra": {"requestBody": {"required": True, "content": _BODIES}},
    "responses": {
        "4XX": {"description": "`error` says why: 400 for a bad photo, 413 for over 64 MB."},
        503: {"description": "The queue is full."},
    },
}


class PredictOptions(BaseModel, extra="forbid"):
    detect: bool | None = Field(None, description="If false, each whole photo is the car.")


class VerifyOptions(PredictOptions):
    false_accept_rate: float | None = Field(None, description="Such as 0.01.")


class SearchOptions(VerifyOptions):
    top: int = Field(10, ge=1, description="How many matches.")


def create_app(
    predictor: Predictor, access: Access, gallery: Photos | None, detect: bool, queue_size: int
) -> FastAPI:
    """Returns the ASGI application, once the model is compiled."""
    queue = UploadQueue(queue_size)
    monitor = Monitor(queue)
    service = Service(predictor, gallery, detect, monitor.batch_sizes.observe)
    app = FastAPIOffline(title="carjax", version=carjax.__version__, redoc_url=None)
    app.middleware("http")(monitor.measure)
    app.add_middleware(with_lingering_close)
    for kind in (CarjaxError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    guarded = APIRouter(dependencies=[Depends(access.check_request)])

    @guarded.post("/predict", **TAKES_PHOTOS)
    async def predict(request: Request, options: Annotated[PredictOptions, Query()]) -> Response:
        """Names every car. As `carjax predict --json`, it gives a line of JSON for each photo."""
        async with queue.admit(request) as uploads:
            records = await service.predict(uploads, options.detect)
        return _json_lines(records, 400 if all("error" in record for record in records) else 200)

    @guarded.post("/verify", **TAKES_PHOTOS)
    async def verify(request: Request, options: Annotated[VerifyOptions, Query()]) -> Response:
        """Tells whether the largest cars of two photos are of one model."""
        async with queue.admit(request) as uploads:
            return JSONResponse(await service.verify(uploads, **options.model_dump()))

    @guarded.post("/search", **TAKES_PHOTOS)
    async def search(request: Request, options: Annotated[SearchOptions, Query()]) -> Response:
        """Lists the gallery's photos that most likely show the same model, the best first."""
        async with queue.admit(request) as uploads:
            return JSONResponse(await service.search(uploads, **options.model_dump()))

    @guarded.post("/preview", include_in_schema=False)
    async def preview(request: Request) -> Response:
        """Converts a photo for the page, since browsers cannot show HEIC or TIFF."""
        async with queue.admit(request) as uploads:
            jpeg, (width, height) = await service.preview(uploads[0])
        return Response(jpeg, headers={"Photo-Size": f"{width} {height}"}, media_type="image/jpeg")

    @guarded.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Gives counts and timings in Prometheus' format."""
        return monitor.report()

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Says what this server can do. It answers only once the model is compiled."""
        return {"status": "ok", "token": bool(access.token)} | service.abilities()

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers=PAGE_POLICY)

    app.include_router(guarded)
    app.mount("/page", StaticFiles(directory=PAGE))
    return app


def _json_lines(records: list[dict[str, Any]], status: int) -> Response:
    kind = "application/json" if len(records) == 1 else "application/x-ndjson"
    return Response("".join(f"{json.dumps(r)}\n" for r in records), status, media_type=kind)


async def _error_response(request: Request, error: Exception) -> Response:
    """Gives every refusal one form: `{"error": REASON}`."""
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        reasons = (f"?{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors())
        return JSONResponse({"error": " ".join(reasons)}, 400)
    return JSONResponse({"error": str(error)}, 400)
