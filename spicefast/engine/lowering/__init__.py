"""Lower each predictor type to standard ONNX operators. Every module mirrors a CPU kernel."""
