"""Steps that install packages, through whichever mirrors the host uses."""

import pytest
from support.images import image
from support.waiting import refused

from torpor import Image, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    ("kind", "package", "command", "expected"),
    [
        ("pip", "six", "python3 -c 'import six; print(six.PY3)'", "True"),
        ("apt", "hello", "hello", "Hello, world!"),
        pytest.param("npm", "semver", "semver 1.2.3", "1.2.3", marks=pytest.mark.long),
    ],
)
def test_a_package_is_installed(home, kind, package, command, expected):
    with Sandbox.create(image=image(kind, getattr(Image.base(), kind)(package))) as sandbox:
        assert sandbox.exec(command, check=True).stdout.strip() == expected


def test_an_unknown_package_is_named(home):
    for recipe, name in [
        (Image.base().apt("bash hello=0.0"), "hello"),
        (Image.base().pip("six==0.0.99"), "six"),
    ]:
        with refused("package_not_found") as caught:
            recipe.build("never")
        assert f"there is no package {name}" in str(caught.value)
