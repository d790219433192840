"""The step profiler, and the tuner of the kernels' block sizes."""
