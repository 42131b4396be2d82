"""Keeps the values of secrets out of what a server sends back."""
