"""A predictor behind HTTP. `serving.py` starts it, and `app.py` has the routes."""

from carjax.extras import require_extra

require_extra(
    "serve", "fastapi", "fastapi_offline", "prometheus_client", "python_multipart", "uvicorn"
)
