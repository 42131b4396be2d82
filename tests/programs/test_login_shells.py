"""A login shell keeps the PATH that the image, the sandbox or the command was given."""

import pytest
from support.archives import entry
from support.images import busybox_recipe
from support.programs import shell

from torpor import Sandbox

BIN = "/.torpor/agent/bin"
SCRIPTS = 'for each in /etc/profile.d/*.sh; do . "$each"; done\n'


def test_every_way_to_a_login_shell(home):
    path = "/opt/it's here:/usr/bin:/bin"
    sandbox = Sandbox.create(env={"PATH": path})
    shell(sandbox, "echo 'PATH=/first:$PATH' > /etc/profile.d/mine.sh", user="root")
    for user, start in [
        *((user, start) for user in ("user", "root", "4321") for start in ("bash -l", "sh -l")),
        ("user", "env -i HOME=/home/user /bin/bash -l"),
        ("user", "sudo -i"),
        ("root", "su - user"),
    ]:
        found = shell(sandbox, start, stdin='echo "$PATH"', user=user)
        assert found.startswith(f"/first:{BIN}:{path}"), (user, start)
    terminal = sandbox.spawn(["bash", "-l"], pty=True)
    terminal.write('echo "$PATH"; exit\n')
    assert f"{BIN}:{path}" in terminal.wait(60).stdout

    assert "/own:/usr/bin" in shell(sandbox, ["bash", "-lc", "echo $PATH"], env={"PATH": "/own:/usr/bin"})
    sandbox.stop()
    sandbox.start()
    assert f"{BIN}:{path}" in shell(sandbox, ["bash", "-lc", 'echo "$PATH"'])


@pytest.mark.slow  # it needs busybox
@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (f"export PATH=/before:/bin:/after\n{SCRIPTS}", f"/before:{BIN}:/tools:/bin:/after"),
        ("# no profile.d here\nPATH=/bin", f"{BIN}:/tools:/bin"),
        (f"{SCRIPTS}PATH=/sbin\n", f"{BIN}:/tools:/bin:/sbin"),
    ],
)
def test_any_images_profile(home, tmp_path, profile, expected):
    recipe = busybox_recipe(tmp_path, entry("etc/profile", profile.encode())).env(PATH="/tools:/bin")
    sandbox = Sandbox.create(image=recipe.build(f"profile-{len(profile)}").name)
    assert shell(sandbox, ["sh", "-lc", "echo $PATH"]) == expected


def test_the_user_may_write_to_both_temporary_folders(sandbox):
    assert shell(sandbox, "touch /tmp/a /var/tmp/a; stat -c %a /tmp /var/tmp").split() == ["1777"] * 2
