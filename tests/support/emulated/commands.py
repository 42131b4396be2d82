"""The test host's command server. It runs inside, as root, and answers each line of JSON with one."""

import json
import subprocess
import tempfile

with open("/dev/virtio-ports/commands", "r+b", buffering=0) as port, open(port.fileno(), "wb") as answers:

    def answer(**fields):
        answers.write(json.dumps(fields).encode() + b"\n")
        answers.flush()

    answer(ready=True)
    for line in open(port.fileno(), "rb"):  # noqa: SIM115
        request = json.loads(line)
        # Files and not pipes, which a process that the command leaves behind would hold open.
        with tempfile.TemporaryFile(dir="/run") as out, tempfile.TemporaryFile(dir="/run") as err:
            done = subprocess.run(request["argv"], input=request["input"].encode(), stdout=out, stderr=err)
            out.seek(0)
            err.seek(0)
            stdout, stderr = (each.read().decode(errors="replace") for each in (out, err))
        answer(returncode=done.returncode, stdout=stdout, stderr=stderr)
