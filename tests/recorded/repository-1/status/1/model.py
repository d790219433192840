from omnitriton.backends.status import StatusFront as TritonPythonModel
