from omnitriton.backends.drawing import VideoFront as TritonPythonModel
