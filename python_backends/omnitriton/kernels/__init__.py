"""GPU kernels in the Triton language. Each is defined by its plain twin in `ops/`.

On Hopper they use programmatic dependent launch: a kernel starts while the ones before it still run, fetches its
weights, and only then waits for its input. So before `wait`, a kernel writes nothing and reads nothing that another
kernel of the step writes. Every program waits, or the chain of dependencies breaks.
"""
