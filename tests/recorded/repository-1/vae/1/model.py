from omnitriton.backends.stage import Stage as TritonPythonModel
