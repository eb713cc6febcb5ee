"""Getting a policy to a robot: as an ONNX file, or through a server."""
