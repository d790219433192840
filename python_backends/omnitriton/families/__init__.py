"""Model families: the base, the registry, and one folder for each model.

Importing a family's package loads no torch. Its workers are imported only in their own stage's process.
"""
