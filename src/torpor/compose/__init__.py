"""Reads a Compose file on the client. `sdk/compose.py` makes a group of the result.

nodes        YAML whose values know their place in the file
variables    `${NAME}`, and files such as `.env`
model        what a project and its services are to be
fields       the forms that a service's fields take
merging      several files as one
storage      a service's volumes, folders, secrets and configs
project      the whole file, and what its services need of one another
"""
