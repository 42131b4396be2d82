"""git over HTTP, which starts threads and then forks."""

from support.waiting import until

SERVER = """
import http.server, os, subprocess

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        env = {"GIT_PROJECT_ROOT": "/tmp", "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "user"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
        env |= {"CONTENT_TYPE": self.headers.get("Content-Type", ""), "PATH": os.environ["PATH"]}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.check_output(["git", "http-backend"], env=env, input=body)
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n" + reply)

    do_POST = do_GET

http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
URL = "http://127.0.0.1:8000/shared.git"
COMMIT = "git -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m pushed"


def test_a_push_arrives_and_the_c_library_is_an_ordinary_file(sandbox):
    sandbox.exec("git init -q --bare -b main /tmp/shared.git", check=True)
    sandbox.spawn(["python3", "-c", SERVER])
    until(lambda: sandbox.exec(f"git clone -q {URL} work").exit_code == 0)
    sandbox.exec(f"{COMMIT} && git push -q origin HEAD:main", cwd="work", check=True)
    assert sandbox.exec("git -C /tmp/shared.git log --format=%s").stdout == "pushed\n"

    libc = sandbox.exec("realpath /lib/*/libc.so.6", check=True).stdout.strip()
    for path in (libc, libc.rpartition("/")[0], "/usr"):
        shown, in_image = sandbox.exec(
            f"stat -c '%a %u %g %Y' {path} /.torpor/image{path}"
        ).stdout.splitlines()
        assert shown == in_image
    sandbox.exec(
        f"cp {libc} {libc}.new && echo >> {libc}.new && mv {libc}.new {libc}", user="root", check=True
    )
    upgraded = sandbox.files.read(libc)
    sandbox.stop()
    sandbox.start()
    assert sandbox.files.read(libc) == upgraded != sandbox.files.read(f"/.torpor/image{libc}")
