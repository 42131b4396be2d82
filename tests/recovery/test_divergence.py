"""A replay that prints anything other than what a caller was given is reported, and no other."""

from support.waiting import until

RANDOM = "od -An -N8 -tx8 /dev/urandom"


def diverged(sandbox):
    found = [event.data for event in sandbox.events(kinds=["diverged"])]
    assert all(each["output_differs"] for each in found)
    return sorted(each["command"] for each in found)


def test_finished_commands_and_cells(home, sandbox):
    commands = [RANDOM, f"{RANDOM} >&2", f"seq 300000; {RANDOM}; seq 300000"]
    cells = ["import uuid; print(uuid.uuid4())", "uuid.uuid4()", "raise ValueError(uuid.uuid4())"]
    for command in (*commands, "for n in $(seq 2000); do echo $n; echo $n >&2; done"):
        sandbox.exec(command)
    for cell in (*cells, "for n in range(2000): print(n)\n6 * 7", "1 / 0"):
        sandbox.run_code(cell)
    sandbox.spawn(spawned := f"{RANDOM} # spawned").wait()
    sandbox.spawn("echo same; echo same >&2").wait()
    home.kill_guest(sandbox)
    sandbox.exec("true")
    assert diverged(sandbox) == sorted([*commands, *cells, spawned])
    assert sandbox.events(kinds=["recovered"])[0].data["diverged"] == 7


def test_what_was_read_of_a_process_that_still_runs(home, sandbox):
    def feed(process, line):
        process.write(line + "\n")
        until(lambda: line.encode() in b"".join(chunk.data for chunk in process.output(follow=False)))

    steady = sandbox.spawn('while read -r line; do echo "$line"; echo "$line" >&2; done')
    changing = sandbox.spawn(command := f'while read -r line; do echo "$({RANDOM}) $line"; done')
    for process in (steady, changing):
        feed(process, "before")
    sandbox.checkpoint()
    for count in (1, 2):  # the second time, their output holds the first recovery's marker
        for process in (steady, changing):
            feed(process, f"after {count}")
        home.kill_guest(sandbox)
        until(lambda count=count: diverged(sandbox) == [command] * count)
        sandbox.checkpoint()
    assert diverged(sandbox) == [command] * 2


def test_callers_in_mid_call(home, sandbox, meanwhile):
    output = sandbox.exec_stream(command := f"{RANDOM}; until [ -e go ]; do sleep 0.05; done")
    next(output), next(output)
    cell = "import os, time, uuid; print(uuid.uuid4(), flush=True)\n"
    cell += "while not os.path.exists('go'): time.sleep(0.05)"
    printed = []
    running = meanwhile(sandbox.run_code, cell, on_stdout=printed.append)
    until(lambda: printed)
    home.kill_guest(sandbox)
    sandbox.files.write("go", b"")
    list(output), running.result(60)
    until(lambda: diverged(sandbox) == sorted([command, cell]))
