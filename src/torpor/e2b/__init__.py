"""E2B's API, translated onto the core, so that E2B's SDKs work unchanged.

`addressing` recognises a request, and `app` hands it to `control` (the REST API) or to `envd` (what E2B
serves inside a sandbox). `bodies`, `views` and `errors` give E2B's formats. `naming` and `recipes` map
templates to images, and `network` maps its rules to egress. `tokens` signs access, and `state` is what is
kept in memory.
"""
