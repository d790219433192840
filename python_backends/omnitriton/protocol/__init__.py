"""What every process agrees on: messages, parameters, settings, the topology and errors. No torch."""
