"""What the tests share: media files, the reference model, and ways to reach a server."""
