"""How each kind of target saves and loads."""
