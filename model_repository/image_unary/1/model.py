from omnitriton.backends.fronts import ImageFront as TritonPythonModel
