"""The programs behind `run_code`. They run as the default user, on the image's own Python (3.8 or later) or,
for `javascript.cjs`, its Node (18 or later). Bash needs no program: see `guest.languages`.

Descriptor 3 is a socket to the guest agent, with one line of JSON for each message. A request is a cell. The
answers are `started`, any number of `result` and `error`, and `end`. Printed text goes to descriptors 1
and 2 as in any program, so that the output of C code and of child processes is caught too.
"""

# The context in which a cell runs if it names only its language.
DEFAULT_CONTEXTS = {"python": "default", "javascript": "default-javascript", "bash": "default-bash"}
