"""Inbound traffic: from a client's connection to a port in a guest.

clients          accepts connections, and bounds their number
reverse_proxy    finds the listener for each HTTP request, and forwards it
auth             checks tokens, links and cookies
upstream         HTTP to the port in the guest
"""
