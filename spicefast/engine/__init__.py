"""Neural models on onnxruntime: their file, their graphs and their devices."""
