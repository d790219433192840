from omnitriton.backends.fronts import ChatFront as TritonPythonModel
