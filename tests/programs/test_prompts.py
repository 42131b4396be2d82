"""Programs that ask their questions on /dev/tty."""

from support.programs import survivors

ASK = "echo url=https://git.invalid | git credential fill"


def test_a_prompt_reaches_the_terminal_of_its_own_process(sandbox):
    other = sandbox.spawn("read -r word < /dev/tty; echo heard $word > /dev/tty", name="other", pty=True)
    asking = sandbox.spawn(ASK, name="git", pty=True)
    assert b"Username" in next(iter(asking.output())).data
    asking.write("ada\r")

    for name, each in survivors(sandbox).items():
        each.process("git").write("secret\r")
        assert "username=ada" in each.process("git").wait(60).stdout
        each.process(other.id).write(f"{name}\r")
        assert f"heard {name}" in each.process(other.id).wait(60).stdout


def test_without_a_terminal_a_prompt_fails_at_once(sandbox):
    sandbox.spawn("cat", pty=True)
    assert "could not read Username" in sandbox.exec(ASK, timeout=60).stderr
    assert sandbox.exec("echo hello > /dev/tty", user="root").exit_code == 1
