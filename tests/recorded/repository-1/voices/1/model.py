from omnitriton.backends.voices import VoicesFront as TritonPythonModel
