"""Trains published models in every mode, resumes them, and compares (docs/testing.md)."""
