"""The `Predictor` interface, its wrappers, and the models that run without onnxruntime."""
