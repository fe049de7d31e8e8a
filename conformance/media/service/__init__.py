"""Any server that is reached over TCP, through a relay that knows nothing of its protocol."""
