"""Records that are lost, damaged or out of date.

`guard` keeps the daemon from starting on them, and `stored` lists what a home holds without asking them.
`repairing` is `torpor repair`: it takes the best copy that `salvage` can get, and has `rebuilding` add what
`describing` makes of the things that this copy does not know.
"""
