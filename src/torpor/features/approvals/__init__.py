"""Waiting for a person.

`asks` says what may be asked, and `opening` puts it on record as the sandbox goes to sleep. `deciding`
takes the answer and wakes the sandbox. `inside` serves `torpor ask`, and `connections` the network.
Every change to a row goes through `store`.
"""
