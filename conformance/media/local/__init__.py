"""Crash states and failed writes on a local file system."""
