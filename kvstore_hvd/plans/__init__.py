"""Decisions as pure functions, so that they can be tested in milliseconds at any rank count."""
