"""Short forms of commands in a sandbox."""


def out(sandbox, command, **options):
    return sandbox.exec(command, check=True, timeout=120, **options).stdout.strip()
