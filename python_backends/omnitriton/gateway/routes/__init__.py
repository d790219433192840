"""OpenAI's HTTP routes."""
