"""Works out the variables that a login shell would end up with, without starting one.

E2B's SDKs run every command in a login shell. Under gVisor that takes several times as long as a short
command, mostly for the `$(id -u)` in /etc/profile. Yet most profiles only test files and export variables.
`syntax` parses that small part of the shell's language, and `evaluation` follows it. Anything else raises
`NeedsShellError`, before it has had an effect, and bash then reads the profiles as usual.

The files are read again for each command, so a change counts at once.
"""


class NeedsShellError(Exception):
    """A profile does something that only bash can be trusted to get right."""
