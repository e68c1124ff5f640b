"""`edgespec service`: a server from login."""
