"""A stand-in for nodeletd that really stops and starts a master, with the real one's bad habits."""
