"""The one sweep, its kinds of fault, and the scenarios that it plays."""
