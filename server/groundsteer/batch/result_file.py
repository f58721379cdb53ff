"""The output of a batch, in OpenAI's format. It is also the only record from which a run resumes."""

import fcntl
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pydantic import JsonValue

from calibration_artifacts.errors import UserError
from groundsteer.batch.row_index import DIGEST_LENGTH, RowIndex

_ID_PATTERN = re.compile(rf"batch_req_[0-9a-f]{{8}}_[0-9a-f]{{{DIGEST_LENGTH}}}")


class RowResult(NamedTuple):
    digest: str
    custom_id: str | None
    # The HTTP status and body, or None if the request was not sent.
    status_code: int | None = None
    body: JsonValue = None
    error_message: str | None = None


class ResultFile:
    """Appends results. Each line's `id` has digests of `settings` and of its request."""

    def __init__(self, path: Path, settings: JsonValue, index: RowIndex) -> None:
        """Lock `path` and mark its results in `index`. Raise UserError if it has any other content."""
        if path.exists() and not path.is_file():
            raise UserError(f"--output-file {path} is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.num_results = self.num_errors = self.num_truncated = 0
        self.first_error: str | None = None
        self._id_prefix = f"batch_req_{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]}_"
        self._file = path.open("a+b")
        try:
            self._lock_file()
            self._read_results(index)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def _lock_file(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is writing to {self.path}") from None

    def _refuse_line(self, line_number: int, reason: str) -> NoReturn:
        raise UserError(
            f"cannot resume from {self.path}: line {line_number} {reason}. The file is unchanged; "
            "remove what does not belong in it, or name another --output-file."
        )

    def _is_partial_result(self, line: bytes) -> bool:
        """Whether `line` is the start of a result whose write was interrupted."""
        line_prefix = f'{{"id":"{self._id_prefix}'.encode()
        return not line.endswith(b"\n") and line_prefix.startswith(line[: len(line_prefix)])

    def _read_results(self, index: RowIndex) -> None:
        self._file.seek(0)
        line = b"\n"
        for line_number, line in enumerate(self._file, 1):
            if line.isspace():
                continue
            try:
                result = json.loads(line)
            except (ValueError, RecursionError):
                if self._is_partial_result(line):
                    self._file.truncate(self._file.tell() - len(line))
                    return
                result = None
            if not (isinstance(result, dict) and _ID_PATTERN.fullmatch(str(result.get("id")))):
                self._refuse_line(line_number, "is not a result of `groundsteer run-batch`")
            if not result["id"].startswith(self._id_prefix):
                self._refuse_line(line_number, "is from another model, profile or --default-steering")
            if not index.set_done(result["id"].removeprefix(self._id_prefix)):
                reason = f"({result.get('custom_id')!r}) is repeated, or its request has changed or is gone"
                self._refuse_line(line_number, reason)
            self._count_result(result)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _count_result(self, result: dict[str, Any]) -> None:
        self.num_results += 1
        if error := result.get("error"):
            self.num_errors += 1
            self.first_error = self.first_error or f"{result.get('custom_id')!r}: {error.get('message')}"
        body = (result.get("response") or {}).get("body") or {}
        self.num_truncated += (
            any(choice["finish_reason"] == "length" for choice in body.get("choices", ()))
            or body.get("status") == "incomplete"
            or body.get("stop_reason") == "max_tokens"
        )

    def append_result(self, result: RowResult) -> None:
        """Write one line, and flush it so that it survives a kill."""
        response = {"status_code": result.status_code, "request_id": result.digest, "body": result.body}
        error_code = "request_failed" if result.status_code else "invalid_request"
        fields = {
            "id": self._id_prefix + result.digest,
            "custom_id": result.custom_id,
            "response": response if result.status_code else None,
            "error": result.error_message and {"code": error_code, "message": result.error_message},
        }
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
        # This writes a lone surrogate as its JSON escape.
        self._file.write(text.encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        self._count_result(fields)
