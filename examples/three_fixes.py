"""Three forks each try a different fix. The one that passes the test becomes the sandbox.

python examples/three_fixes.py
"""

from concurrent.futures import ThreadPoolExecutor

from torpor import Sandbox

TEMPLATE = "def median(values):\n    v, half = sorted(values), len(values) // 2\n    return {}\n"
TEST = "from stats import median\nassert median([3, 1, 2]) == 2\nassert median([4, 1, 3, 2]) == 2.5\n"
FIXES = {
    "take the lower one": "v[half - 1]",
    "average the middle two": "(v[half] + v[~half]) / 2",
    "average the ends": "(v[0] + v[-1]) // 2",
}


def attempt(fork: Sandbox, fix: str) -> bool:
    fork.files.write("stats.py", TEMPLATE.format(FIXES[fix]))
    return fork.exec("python3 -B test_stats.py").exit_code == 0


def main() -> None:
    with Sandbox.create() as sandbox:
        sandbox.files.write("stats.py", TEMPLATE.format("v[half]"))
        sandbox.files.write("test_stats.py", TEST)
        print("Before: exit code", sandbox.exec("python3 -B test_stats.py").exit_code)

        forks = sandbox.fork(count=len(FIXES), ttl="10m")
        with ThreadPoolExecutor() as pool:
            passed = list(pool.map(attempt, forks, FIXES))
        for fix, passes in zip(FIXES, passed, strict=True):
            print(f"  {fix}: {'passes' if passes else 'fails'}")

        forks[passed.index(True)].promote()
        for fork in forks:
            fork.terminate()
        print("After promoting the winner: exit code", sandbox.exec("python3 -B test_stats.py").exit_code)


if __name__ == "__main__":
    main()
