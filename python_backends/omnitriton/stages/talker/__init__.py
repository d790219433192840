"""What the talkers of several families share."""
