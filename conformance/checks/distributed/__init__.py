"""Saves and loads on several gloo processes."""
