"""The `archive` tier, exports, and the upkeep of what is stored.

`feature` joins these to the lifecycle, with `settings`. `transfers` copies checkpoints to and from the
archive, and `archiving` decides which leave the disk. `exporting` and `importing` handle export files, and
`metadata` describes a checkpoint in those and in the archive. `collecting` is `torpor gc`, which `pressure`
hastens on a full disk. `retention` deletes by age, and `verifying` is `torpor verify`.
"""
