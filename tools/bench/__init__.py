"""`make bench`: speed figures and numerical checks."""
