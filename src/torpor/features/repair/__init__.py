"""`torpor repair`, for records that are lost, damaged or out of date.

`repairing` runs it: it takes the best copy of the records that `salvage` can get, and `rebuilding` adds rows
for the stored things that this copy does not know. `describing` derives those rows from the things
themselves.
"""
