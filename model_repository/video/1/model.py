from omnitriton.backends.fronts import VideoFront as TritonPythonModel
