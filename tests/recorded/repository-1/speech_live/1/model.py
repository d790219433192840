from omnitriton.backends.live import LiveFront as TritonPythonModel
