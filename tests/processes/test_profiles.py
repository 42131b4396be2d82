"""`/bin/bash -l -c` spares the shell its profiles where it can, and gives what `--login` gives either way."""

import pytest

from torpor import Sandbox

# Its last line tells whether bash was spared.
REPORT = """export -p; declare -F; alias; umask; shopt login_shell; echo "$PWD ${V-unset} $-"
mapfile -d '' argv < /proc/$$/cmdline; echo "${argv[1]}" """

FOLLOWED = [
    "",
    "export V=1 W='a  b' X=\"$HOME/é $V\" # a comment",
    "V=~/bin:$PATH; export V; unset LANG USER",
    'case ":${PATH}:" in\n  *:"$HOME/.cargo/bin":*)\n    ;;\n  *)\n'
    'export PATH="$HOME/.cargo/bin:$PATH"\n;;\nesac',
    "case $USER in ro*t|u*r*) export V=1;; user) export V=2; esac\ncase ab in a*ab) export W=1;; esac",
    '[ -s "$HOME/none" ] && . "$HOME/none" || export V=${NONE:-$USER}${USER:+:x}${NONE-y}',
    'if [ ! -d /tmp ]; then export V=1; elif test "$(id -u)" -ne 0; then export V=2; else export V=3; fi',
    'if ! [ -r /etc/shadow ] && [ -n "$BASH_VERSION" ] && [ -z "$PS1" ]; then export V="$- $BASH"; fi',
    "for V in /etc/profile.d/*.sh ''; do export W=$W,$V; done; unset V",
    "export V=1\nreturn\nwhat { follows ( is never read",
    "if [ -f /none ]; then echo not run; fi",
]
LEFT_TO_BASH = [
    "echo hello",
    "V=not-exported",
    "f() { :; }",
    "alias ll='ls -l'",
    "umask 077",
    "cd /tmp",
    "set -u",
    "export V=$(uname)",
    "export V=$HOSTNAME",
    'export V="$BASH_VERSION"',
    "export V=a:~/b",
    "export V=1\r\n",
    "\ufeffexport V=1",
    "export W='a b'; [ $W = a ] || export V=1",
    "[ $NONE = a ] || export V=1",
    "[ -f .profile ] && export V=1",
    "for V in /none/*; do export V; done",
    "export V=1; if true; then fi",
    "export V='a''",
    ". /none; export V=1",
    "export V=1; return; )",
    "export V=x; while [ $V != " + "x" * 500 + " ]; do V=x$V; done",
]


@pytest.fixture(scope="module")
def own(shared_home):
    with Sandbox.create() as sandbox:
        yield sandbox


def is_spared(sandbox, **options):
    ours, real = (sandbox.exec(["/bin/bash", flag, "-c", REPORT], **options) for flag in ("-l", "--login"))
    *said, flag = ours.stdout.splitlines()
    assert (said, ours.stderr, ours.exit_code) == (real.stdout.splitlines()[:-1], real.stderr, 0)
    return flag == "--noprofile"


def test_the_profiles_of_base_are_followed(own):
    for options in ({}, {"user": "root"}, {"user": "4321"}, {"env": {"PATH": "/own:/usr/bin"}}):
        assert is_spared(own, **options), options
    assert not is_spared(own, env={"BASH_ENV": "/dev/null"})


def test_what_an_installer_changes_counts_at_once(own):
    def run(script):
        return own.exec(["/bin/bash", "-l", "-c", script]).stdout

    assert run("tool") == ""
    run("mkdir -p .local/bin; cp /usr/bin/whoami .local/bin/tool")
    assert run("tool") == "user\n"
    run("echo '[[ a == a ]] && echo bash' > bare; chmod +x bare")  # it has no #! line
    assert run("./bare") == own.exec("./bare").stdout == "bash\n"
    for value in "12":
        own.files.write("/etc/profile.d/tool.sh", f"export TOOL={value}\n", user="root")
        assert run("printenv TOOL") == f"{value}\n"
    assert is_spared(own)
    own.files.write("/etc/profile.d/tool.sh", "tool() { echo a function; }; echo >> ~/logins\n", user="root")
    assert (run("tool"), own.files.read_text("logins")) == ("a function\n", "\n")
    own.files.remove("/etc/profile.d/tool.sh", user="root")


def test_any_profile_gives_what_bash_gives(own):
    for profile in FOLLOWED + LEFT_TO_BASH:
        own.files.write(".bash_profile", profile)
        assert is_spared(own) == (profile in FOLLOWED), profile
    own.files.remove(".bash_profile")
