from omnitriton.backends.drawing import ImageFront as TritonPythonModel
