"""Traffic to and from sandboxes.

rules, addresses            egress rules, and the address ranges that are closed by default
gateway, proxy              the two ways in for a guest's connections: redirected, or through the HTTP proxy
outbound, flows             one sandbox's egress decisions, and the hooks that features use
dialer, host_proxy          DNS and connections to servers, through the host's own proxy if it has one
credentials, redaction/     put secrets into requests, and take them out of responses
http_server, http_client    HTTP/1.1 with the guest and with servers; `messages` has what they share
pipes, tls                  duplex byte streams, and TLS over them
authority, trust            the authority that guests trust, and those that the host trusts
self_signed                 the daemon's own certificate
ingress/                    inbound traffic to listeners
"""
