"""Measurements and the papers' experiments, each of which is one command."""
