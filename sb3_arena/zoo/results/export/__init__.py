"""An agent without this package: ONNX graphs, Unity's model files, plain state dicts and Udacity's hand-in."""
