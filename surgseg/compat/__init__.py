"""Readers of formats that earlier releases stored and that are no longer written."""
