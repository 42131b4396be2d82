"""The program behind `run_code`. It runs on the image's own Python, 3.8 or later, as the default user.

Descriptor 3 is a socket to the guest agent, with one line of JSON for each message. A request is a cell. The
answers are `started`, any number of `result` and `error`, and `end`. Printed text goes to descriptors 1
and 2 as in any program, so that the output of C code and of child processes is caught too.
"""
