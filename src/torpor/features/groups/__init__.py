"""Groups: sandboxes that reach one another by name, and that are saved and copied as one moment.

The state of a connection between members is all in their two guests (`torpor.guest.group`). So any moment at
which every member is frozen is a consistent one, and the daemon has nothing of its own to save.

- `feature`: the hooks, and what each member is told of the others.
- `relay`: carrying the members' traffic, and answering for their names.
- `membership`: making, finding and joining groups.
- `together`: locking, freezing and committing all members at once.
- `moves`: pause, resume and terminate.
- `history`: checkpoint and rollback.
- `forking`: fork.
"""
