"""Users' files to arrays and back. No torch."""
