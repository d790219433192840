"""The ar, dit and vae stages: a prompt becomes pictures or a video."""
