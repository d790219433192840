from omnitriton.backends.metrics import MetricsModel as TritonPythonModel
