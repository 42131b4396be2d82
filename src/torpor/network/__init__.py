"""Traffic to and from sandboxes: the rules, the proxy and the listeners."""
