"""Processes: fork servers, workers, jobs of several ranks, and the patches that they carry."""
