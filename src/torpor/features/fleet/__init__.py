"""One daemon among many, which share PostgreSQL and an archive.

Each sandbox's row names one host, its owner, and only the owner locks and changes it. The name changes when
the owner hands the sandbox over, or when the owner's lease has ended. A single host loads only `opening`.
"""
