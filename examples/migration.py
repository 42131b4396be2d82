"""An agent proposes a database migration, sleeps until a person decides, and goes on from the same line.

python examples/migration.py
"""

from torpor import Approval, Sandbox

# A real agent would have a model write the migration. This one runs in the sandbox and needs no key.
AGENT = """
import pathlib, sqlite3, subprocess

database = sqlite3.connect("shop.db", isolation_level=None)
database.executescript("CREATE TABLE users (name, fax); INSERT INTO users VALUES ('Ada', '555-0100');")
migration = pathlib.Path("0042.sql")
migration.write_text("ALTER TABLE users ADD COLUMN email;\\nALTER TABLE users DROP COLUMN fax;\\n")
print("0042.sql is ready. It drops a column, so I will ask first.", flush=True)

ask = ["torpor", "ask", "Apply migration 0042 to shop.db?", "--guard", migration]
answer = subprocess.run(ask, stdout=subprocess.PIPE, text=True)
# Days may have passed. The database is still open, and `migration` is still in memory.
print("The reviewer said:", answer.stdout.strip() or "nothing")
if answer.returncode == 0:
    database.executescript(migration.read_text())
print("Columns:", ", ".join(row[1] for row in database.execute("PRAGMA table_info(users)")))
"""


def main() -> None:
    with Sandbox.create() as sandbox:
        agent = sandbox.spawn(["python3", "-c", AGENT], name="agent")
        asked = next(event for event in sandbox.events(follow=True) if event.kind == "asked")
        approval = Approval.get(asked.data["approval"])
        print(f"The sandbox sleeps on: {approval.question}")
        print(f"Decide at {approval.url}\nor run: torpor approve {approval.id}", flush=True)
        approval.wait()
        print(agent.wait().stdout, end="")


if __name__ == "__main__":
    main()
