"""Who may call, and how much.

`keys` makes and checks API keys, and `sign_ins` opens browser sessions. `key_policy` limits what an agent key
may do, and `rate_limit` how often any caller may call. `open_requests` cancels calls that lose their right.
"""
