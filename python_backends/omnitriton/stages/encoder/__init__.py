"""The encoder stage: a conversation or a recording becomes a prompt or a transcript."""
