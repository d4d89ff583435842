"""Translates pure JAX functions to ONNX. `convert.to_onnx` is the entry point."""

import os

from carjax.extras import require_extra

require_extra("export", "onnx", "onnxruntime")
# Unless this is set before it loads, ONNX Runtime sends usage data to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
