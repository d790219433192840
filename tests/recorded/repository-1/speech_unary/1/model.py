from omnitriton.backends.fronts import SpeechFront as TritonPythonModel
