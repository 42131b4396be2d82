"""OpenCode, unmodified, mends a bug in a sandbox, and asks a person before it commits.

python examples/coding_agent.py                     # with a scripted stand-in for a model
MODEL_API_KEY=… python examples/coding_agent.py https://api.example.com/v1 MODEL
"""

import json
import os
import sys
from urllib.parse import urlsplit

from torpor import Image, Sandbox, Secret
from torpor.bench.model import Model, Reply

# npm's package `opencode-ai` only picks this one, which needs no Node.
INSTALL = """curl -fsSL "${NPM_CONFIG_REGISTRY:-https://registry.npmjs.org}/opencode-linux-x64/-/$PACKAGE" |
    tar -xz -C /usr/local --strip-components=1 package/bin/opencode"""
IMAGE = (
    Image.base().apt("ripgrep").run(INSTALL, user="root", env={"PACKAGE": "opencode-linux-x64-1.19.5.tgz"})
)

PLUGIN = """
export const AskFirst = async ({ $ }) => ({
  "tool.execute.before": async ({ tool }, { args }) => {
    if (tool !== "bash" || !/\\bgit\\b.*\\b(commit|push)\\b/s.test(args.command)) return;
    const answer = await $`torpor ask ${"May the agent run: " + args.command}`.nothrow().quiet();
    if (answer.exitCode !== 0) throw new Error(`Not approved: ${answer.stdout}${answer.stderr}`);
  },
});
"""
PROJECT = {
    "stats.py": "def median(values):\n    v, half = sorted(values), len(values) // 2\n    return v[half]\n",
    "test_stats.py": "from stats import median\n\nassert median([4, 1, 3, 2]) == 2.5\nprint('passed')\n",
}
TASK = "test_stats.py fails. Fix stats.py, run the test, and commit."

FILE, FIX = "/home/user/project/stats.py", "return (v[half] + v[~half]) / 2"
SCRIPT = [
    ("I will read the code first.", "read", {"filePath": FILE}),
    (
        "An even count has two middles.",
        "edit",
        {"filePath": FILE, "oldString": "return v[half]", "newString": FIX},
    ),
    ("Now the test.", "bash", {"command": "python3 -B test_stats.py", "description": "Run the test"}),
    ("It passes.", "bash", {"command": "git commit -qam 'Average two middles'", "description": "Commit"}),
]


def scripted(request: dict) -> Reply:
    """The stand-in's next reply, from the tool results that the request holds."""
    results = [each["content"] for each in request["messages"] if each["role"] == "tool"]
    if not request.get("tools"):
        return Reply("Fix the median")  # OpenCode asks for a title
    if len(results) == len(SCRIPT) or (len(results) == 3 and "passed" not in results[2]):
        return Reply("That is all I can do.", think=1)
    text, tool, arguments = SCRIPT[len(results)]
    return Reply(text, (tool, arguments), think=1)


def work(url: str, model: str, key: str, rule: str) -> str:
    """Run the agent against an API like OpenAI's, at the host that `rule` names. Returns its patch."""
    Secret.set("model", key, hosts=[rule], env="MODEL_API_KEY")
    options = {"baseURL": url, "apiKey": "{env:MODEL_API_KEY}"}  # which holds only a placeholder
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model: {}}}
    config = {"provider": {"own": provider}, "model": f"own/{model}", "plugin": ["/home/user/ask-first.js"]}
    env = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    with Sandbox.create(IMAGE, cpus=2, memory_mb=2048, env=env, egress=[rule], secrets=["model"]) as sandbox:
        sandbox.files.write("ask-first.js", PLUGIN)
        for name, text in PROJECT.items():
            sandbox.files.write(f"project/{name}", text)
        begin = "git init -q && git config user.name Agent && git config user.email agent@example.com"
        sandbox.exec(
            f"{begin} && git add . && git commit -qm Begin && git tag begin", cwd="project", check=True
        )

        print(f"Sandbox {sandbox.id} is at work. `torpor approvals` shows what it asks.", flush=True)
        done = sandbox.exec(["opencode", "run", TASK], cwd="project", check=True)
        print(done.stdout.strip())
        return sandbox.exec("git diff begin HEAD", cwd="project", check=True).stdout


def main(url: str | None = None, model: str = "stand-in") -> None:
    if url is not None:
        print(work(url, model, os.environ["MODEL_API_KEY"], urlsplit(url).netloc))
    else:
        with Model(scripted) as stand_in:
            print(work(f"{stand_in.url}/v1", model, "a-key-that-the-sandbox-never-sees", stand_in.rule))


if __name__ == "__main__":
    main(*sys.argv[1:])
