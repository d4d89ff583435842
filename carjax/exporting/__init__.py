"""Writes a model as a folder for others: in ONNX, or in carjax's own small form."""
