"""The web console: its pages and assets, and the checks on the browsers that ask for them.

The assets are plain ES modules that call `/v1` like any other client. `daemon.mounts.console` serves them.
"""
