"""The custom ops as TensorRT plugins."""
