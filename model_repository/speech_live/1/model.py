from omnitriton.backends.fronts import LiveFront as TritonPythonModel
