"""A module of the script's, in which scenarios.py keeps values."""
