"""The text front end of speech, chat templates and detokenising. No torch."""
