"""What the families share, by stage."""
