"""The thinker stage."""
