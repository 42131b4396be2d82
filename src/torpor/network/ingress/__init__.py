"""Inbound traffic: from a client's connection to a port in a guest."""
