"""The layers of window and recurrent networks that run outside onnxruntime."""
