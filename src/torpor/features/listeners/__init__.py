"""Inbound traffic. `feature` keeps the listeners and their sockets, and `ports` connects them to guests."""
