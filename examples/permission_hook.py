#!/usr/bin/env python3
"""A permission hook for a coding agent that runs inside a sandbox. Risky tool calls wait for a person.

It reads the tool call as JSON and exits 0 to let it run, or 2 with the reason on stderr, which is what
Claude Code expects of a `PreToolUse` hook. Copy it into the sandbox and put this in the agent's
`.claude/settings.json`. The long timeout lets the hook outlast a reviewer's weekend.

    {"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [
        {"type": "command", "command": "python3 ~/permission_hook.py", "timeout": 604800}]}]}}

A hook is cooperative. To bind an agent that might not cooperate, use egress rules.
"""

import json
import re
import subprocess
import sys

# Everything else needs a yes. So does any command that the shell could turn into several.
HARMLESS = re.compile(r"(ls|cat|pwd|grep|head|tail|wc|pytest|git status)( [\w./=*,: -]*)?")
BLOCK = 2


def main() -> int:
    call = json.load(sys.stdin)
    tool, details = call["tool_name"], call["tool_input"]
    if tool == "Bash" and HARMLESS.fullmatch(details["command"]):
        return 0
    question = f"May the agent use {tool}? {details.get('command', '')[:200]}"
    answer = subprocess.run(
        ["torpor", "ask", question, "--action", json.dumps(details)], capture_output=True, text=True
    )
    if answer.returncode == 0:
        return 0
    print(f"Not approved: {answer.stdout.strip() or answer.stderr.strip()}", file=sys.stderr)
    return BLOCK


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception as error:  # any other exit code would let the call through
        print(f"The permission hook failed: {error!r}", file=sys.stderr)
        sys.exit(BLOCK)
