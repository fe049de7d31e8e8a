"""Runs checks: owns the processes and folders of a run, and grades what comes back."""
