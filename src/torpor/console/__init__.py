"""The web console. `pages` serves its HTML and assets, and `origins` refuses requests from other sites.

The assets are plain ES modules that call `/v1` like any other client. `daemon.mounts.console` serves them.
"""
