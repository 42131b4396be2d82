"""Which tests are `slow`, and so left out of `scripts/test --quick`, although nobody has marked them."""

# These need root or an installed tool, or start a daemon for one test.
SLOW_FIXTURES = {"root", "browser", "seaweedfs", "new_home", "tools"}

# Tests with a daemon or a guest cost about a second each, so only those in these files are quick.
# They are a cross-section of the product: about one file for each feature.
QUICK_FILES = {
    "approvals/test_inside.py",
    "approvals/test_outside.py",
    "bounds/test_requests.py",
    "files/test_files.py",
    "lifecycle/test_branching.py",
    "lifecycle/test_input.py",
    "lifecycle/test_resting.py",
    "listeners/test_http.py",
    "mcp_server/test_tools.py",
    "network/test_outbound.py",
    "network/test_secrets.py",
    "processes/test_code.py",
    "processes/test_exec.py",
    "recovery/test_replay.py",
    "server/test_every_route.py",
    "server/test_keys.py",
    "surface/test_cli.py",
    "surface/test_sdk.py",
    "usage/test_events.py",
    "volumes/test_volumes.py",
}


def is_slow(file, fixtures):
    """`file` is the test's path under tests/. `fixtures` includes those that its own fixtures use."""
    return bool(SLOW_FIXTURES & set(fixtures)) or ("shared_home" in fixtures and file not in QUICK_FILES)
