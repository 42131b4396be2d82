"""Joins `torpor.images`, which knows only files, to guests and to the records.

`feature` runs a build, with `pulls` for registries, `downloads` for URLs and `steps` for commands. `warming`
starts a warm image's command, `committing` makes an image of a sandbox's files, and `catalogue` keeps each
project's images by name. `dev` is the recipe of the built-in image of that name.
"""
