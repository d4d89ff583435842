"""Runs an ONNX model on ONNX Runtime's CPU engine."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from carjax.threads import core_count


class Session:
    """A model, or its file, as a function from named arrays to named arrays."""

    def __init__(self, model: onnx.ModelProto | Path, threads: int | None = None) -> None:
        source = model if isinstance(model, Path) else model.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or core_count()
        # Threads that spin while they wait would take the cores from JAX's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))
