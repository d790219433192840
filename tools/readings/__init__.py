"""How well the text front end reads everyday English."""
