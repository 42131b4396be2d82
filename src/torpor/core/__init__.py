"""What Torpor does, whichever API asks for it.

`host.Host` holds the parts. The lifecycle is plain functions on it, one module for each kind of move:
`creating`, `resting`, `stopping`, `branching`, `history`, `updating` and `ending`. Everything that
stands on the lifecycle is a `feature.Feature` in `features`.
"""
