"""Keeps the values of secrets out of what a server sends back.

responses      redacts a whole HTTP response; start here
patterns       the encodings in which a value is recognised
redactor       replaces values in a stream of bytes
compression    gzip and deflate bodies
upgrades       WebSocket and other protocols after a 101
"""
