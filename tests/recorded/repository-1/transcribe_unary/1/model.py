from omnitriton.backends.fronts import TranscribeFront as TritonPythonModel
