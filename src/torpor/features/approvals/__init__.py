"""Approvals: questions that a sandbox waits for a person to answer.

`asks` validates a question, `actions` keeps its numbers exact, `guards` reads its guarded files, and `asking`
records it as the sandbox goes to sleep. `decisions` takes the answer and wakes the sandbox. Every change to a
row goes through `store`, and `pruning` deletes old ones.

`guest_asks` serves `torpor ask`, and `connections` holds outbound connections for approval. `lineage` links a
repeated question to the first, and `rewinding` handles a recovery.

`views`, `evidence`, `links`, `webhooks` and `webhook_messages` show approvals to people.
"""
