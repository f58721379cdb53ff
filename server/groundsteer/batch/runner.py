"""Sends the rows of a batch that have no result, and appends their results in the input's order."""

from collections.abc import Awaitable, Callable
from contextlib import closing

import httpx
from tqdm import tqdm

from groundsteer.batch.result_file import ResultFile, RowResult
from groundsteer.batch.row_index import RowIndex
from groundsteer.batch.rows import BatchRow
from groundsteer.event_loop import Job, run_jobs

# Takes a route and a JSON body. An exception ends the run, and leaves the row without a result.
type PostJson = Callable[[str, bytes], Awaitable[httpx.Response]]


async def _reject_row(digest: str, row: BatchRow, error_message: str) -> RowResult:
    return RowResult(digest, row.custom_id, error_message=f"{row.location}: {error_message}")


async def _send_row(digest: str, row: BatchRow, body: bytes, post_json: PostJson) -> RowResult:
    response = await post_json(row.url, body)
    if not response.headers.get("content-type", "").startswith("application/json"):
        error_message = f"the response is not JSON: {response.text[:200]!r}"
        return RowResult(digest, row.custom_id, response.status_code, None, error_message)
    fields = response.json()
    if response.is_success:
        return RowResult(digest, row.custom_id, response.status_code, fields)
    error_message = fields.get("error", {}).get("message") or response.reason_phrase
    return RowResult(digest, row.custom_id, response.status_code, fields, error_message)


def _create_job(digest: str, row: BatchRow, post_json: PostJson) -> Job[RowResult]:
    if row.error_message:
        return Job(_reject_row(digest, row, row.error_message))
    try:
        body = row.read_body()
    except OSError as error:
        return Job(_reject_row(digest, row, error.strerror or str(error)))
    return Job(_send_row(digest, row, body, post_json), len(body))


def run_pending_rows(
    index: RowIndex, result_file: ResultFile, post_json: PostJson, max_concurrency: int, max_bytes: int
) -> None:
    """Keep at most `max_concurrency` requests, with about `max_bytes` of bodies, in progress."""
    jobs = (_create_job(digest, row, post_json) for digest, row in index.read_pending_rows())
    with (
        closing(run_jobs(jobs, max_concurrency, max_bytes)) as results,
        # Results arrive in bursts, so the rate is the mean over the whole run.
        tqdm(total=index.num_rows, initial=result_file.num_results, unit="row", smoothing=0) as progress_bar,
    ):
        for result in results:
            result_file.append_result(result)
            if result.error_message:
                progress_bar.set_postfix(failed=result_file.num_errors, refresh=False)
            progress_bar.update()
