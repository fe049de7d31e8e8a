"""The multi-rank checks on a launcher's own ranks, against the user's real storage."""
