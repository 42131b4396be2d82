"""Long runs for maintainers, behind `scripts/soak`. docs/endurance.md describes them."""


class BrokenPromiseError(Exception):
    """The product did something that its manual rules out."""


def expect(what, found, wanted):
    if found != wanted:
        raise BrokenPromiseError(f"{what}: found {found!r}, expected {wanted!r}")


def require(holds, complaint):
    if not holds:
        raise BrokenPromiseError(complaint)
