"""A sandbox back end for LangChain's deepagents."""

from __future__ import annotations

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from torpor import InvalidError, Sandbox, TorporError
from torpor.sdk.values import Duration, seconds

_LONGEST_ARGUMENT = 100_000  # bytes; Linux allows 128 KiB, and deepagents' own edits can be longer
_FILE_ERRORS = {
    "file_not_found": "file_not_found",
    "folder_not_found": "file_not_found",
    "is_a_folder": "is_directory",
    "bad_path": "invalid_path",
    "not_a_file": "invalid_path",
    "not_a_folder": "invalid_path",
    "permission_denied": "permission_denied",
    "read_only": "permission_denied",
}
_READABLE = '[ ! -e "$1" ] || [ -r "$1" ]'
_WRITABLE = 'path=$1; until [ -e "$path" ]; do path=${path%/*}; path=${path:-/}; done; [ -w "$path" ]'


class TorporSandbox(BaseSandbox):
    """A deepagents back end whose commands and files are those of a Torpor sandbox.

    The caller creates the sandbox and ends it. `timeout` bounds a command for which the model gives no
    limit, and None or 0 is no bound.
    """

    def __init__(self, sandbox: Sandbox, *, timeout: Duration | None = "10m") -> None:
        if not isinstance(sandbox, Sandbox):
            raise InvalidError(
                f"{sandbox!r:.80} is not a Sandbox; get one with Sandbox.create or Sandbox.get"
            )
        self.sandbox = sandbox
        """The sandbox that it works in."""
        self._timeout = seconds(timeout)

    @property
    def id(self) -> str:
        """The sandbox's id."""
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a command in a shell. Its two streams come as one, in the order in which it wrote them."""
        if "\0" in command:
            return ExecuteResponse("A command cannot contain a NUL character.", exit_code=126)
        limit = (self._timeout if timeout is None else timeout) or None
        if len(command.encode(errors="replace")) <= _LONGEST_ARGUMENT:
            result = self.sandbox.exec(f"exec 2>&1; {command}", timeout=limit)
        else:
            result = self.sandbox.exec('exec 2>&1; eval "$(cat)"', stdin=command, timeout=limit)
        output = result.stdout + result.stderr  # a syntax error comes before the streams are joined
        if result.timed_out:
            output += f"\nThe command was killed after its timeout of {limit:g} s."
        return ExecuteResponse(output, 124 if result.timed_out else result.exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write files, and any missing folders above them. Each succeeds or fails alone."""
        responses = []
        for path, content in files:
            try:
                self._check_access(path, _WRITABLE)
                self.sandbox.files.write(path, content)
                responses.append(FileUploadResponse(path))
            except TorporError as error:
                responses.append(FileUploadResponse(path, error=_describe(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read files. Each succeeds or fails alone."""
        responses = []
        for path in paths:
            try:
                self._check_access(path, _READABLE)
                responses.append(FileDownloadResponse(path, self.sandbox.files.read(path)))
            except TorporError as error:
                responses.append(FileDownloadResponse(path, error=_describe(error)))
        return responses

    def _check_access(self, path: str, test: str) -> None:
        """Refuse a path that the agent's commands could not use, since `files` acts as root."""
        if not path.startswith("/") or "\0" in path or len(path) > 4095:
            raise InvalidError("the path must be absolute, and valid on Linux", code="bad_path")
        if self.sandbox.exec(["sh", "-c", test, "sh", path]).exit_code:
            raise InvalidError("the sandbox's user may not use the path", code="permission_denied")


def _describe(error: TorporError) -> str:
    """Give deepagents' name for an error, or Torpor's message if it has none."""
    return _FILE_ERRORS.get(error.code, str(error))
