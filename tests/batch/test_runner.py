"""Reading, running and resuming a batch. The requests go to the shared server."""

import asyncio
import json
import random
import tracemalloc
from contextlib import closing
from functools import partial

import pytest

from calibration_artifacts.errors import UserError
from groundsteer.batch.result_file import ResultFile, RowResult
from groundsteer.batch.row_index import RowIndex
from groundsteer.batch.rows import build_image_rows, read_request_rows
from groundsteer.batch.runner import run_pending_rows
from tests.servers import assert_json_close, build_user_messages
from tests.tiny import ALL_METHODS, THUMBNAILS

MESSAGES = build_user_messages("What is this?", THUMBNAILS[0])


def build_line(custom_id, url="/v1/chat/completions", **fields):
    body = {"messages": build_user_messages(f"Hello {custom_id}"), "max_tokens": 2, "temperature": 0}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body | fields})


class Batch:
    def __init__(self, directory):
        self.input_path, self.output_path = directory / "requests.jsonl", directory / "results.jsonl"
        self.num_sent = 0

    def write_input(self, lines):
        self.input_path.write_text("\n".join(lines), errors="surrogateescape")

    def open_index(self):
        return closing(RowIndex(partial(read_request_rows, self.input_path)))

    def run(self, server, settings="model"):
        async def post_json(route, body):
            self.num_sent += 1
            headers = {"content-type": "application/json"}
            return await asyncio.to_thread(server.http.post, route, content=body, headers=headers)

        self.num_sent = 0
        with self.open_index() as index, closing(ResultFile(self.output_path, settings, index)) as output:
            run_pending_rows(index, output, post_json, max_concurrency=4, max_bytes=1 << 20)
        return [json.loads(line) for line in self.output_path.read_bytes().splitlines()]

    def write_empty_results(self):
        with self.open_index() as index, closing(ResultFile(self.output_path, "model", index)) as output:
            for digest, row in index.read_pending_rows():
                output.append_result(RowResult(digest, row.custom_id, 200, {}))


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


def test_each_row_gets_the_servers_response(server, batch):
    steering = ALL_METHODS | {"claims": True}
    turn = {"role": "assistant", "content": "A dog."}
    batch.write_input(
        [
            "\ufeff" + build_line("猫", messages=MESSAGES, steering=steering) + "\r",
            "",
            build_line("plain", messages=MESSAGES, steering=False),
            build_line("verify", "/v1/steering/verify", messages=[*MESSAGES, turn]),
        ]
    )
    results = batch.run(server)
    assert [(result["custom_id"], result["error"]) for result in results] == [
        (custom_id, None) for custom_id in ("猫", "plain", "verify")
    ]
    steered, plain, verification = (result["response"]["body"] for result in results)
    assert_json_close(steered["choices"], server.chat(MESSAGES, steering=steering, max_tokens=2)["choices"])
    assert "steering" not in plain["choices"][0] and verification["object"] == "steering.verification"


def test_a_bad_row_gets_an_error_and_the_others_run(server, batch):
    # Each line, with its `custom_id`, its HTTP status and a part of its message.
    cases = [
        ("{", None, None, "line 2: "),
        ("{", None, None, "line 3: "),
        ('{"custom_id": "\udce9"}', None, None, "UTF-8"),
        (build_line(7), None, None, "custom_id"),
        (build_line("first"), "first", None, "same `custom_id`"),
        ('{"custom_id": "a"}', "a", None, "`method`"),
        (build_line("h").replace("POST", "GET"), "h", None, "use 'POST'"),
        (build_line("b", "/sleep"), "b", None, "`url` is '/sleep'"),
        (build_line("c", stream=True), "c", None, "cannot stream"),
        (build_line("d")[:-1] + ', "steering": false}', "d", None, "inside `body`"),
        (build_line("e", steering={"guard": {"alpha": 99}}), "e", 400, "steering.guard.alpha"),
        (build_line("f", model="other"), "f", 404, "other"),
        (build_line("g", messages=build_user_messages("Hi", "data:image/png;base64,AA")), "g", 400, "image"),
    ]
    batch.write_input([build_line("first"), *(line for line, *_ in cases), build_line("last")])
    first, *results, last = batch.run(server)
    assert first["error"] is last["error"] is None
    for result, (_, custom_id, status_code, message) in zip(results, cases, strict=True):
        assert (result["custom_id"], (result["response"] or {}).get("status_code")) == (
            custom_id,
            status_code,
        )
        assert message in result["error"]["message"]
    assert batch.run(server) == [first, *results, last] and batch.num_sent == 0


def test_a_run_resumes_from_any_byte_with_no_row_lost_or_repeated(server, batch):
    custom_ids = [f"é{index}" for index in range(5)]
    batch.write_input(map(build_line, custom_ids))
    batch.run(server)
    content = batch.output_path.read_bytes()
    line_length = content.index(b"\n")
    for size in [1, line_length, line_length + 1, *random.Random(0).sample(range(len(content)), 5)]:
        batch.output_path.write_bytes(content[:size])
        num_complete = content[: size + 1].count(b"\n")
        assert [result["custom_id"] for result in batch.run(server)] == custom_ids
        assert batch.num_sent == len(custom_ids) - num_complete
        assert (
            batch.output_path.read_bytes().splitlines()[:num_complete] == content.splitlines()[:num_complete]
        )


def test_new_rows_and_rows_whose_result_was_deleted_run(server, batch):
    batch.write_input(map(build_line, "abc"))
    first, _, third = batch.run(server)
    batch.output_path.write_text(f"{json.dumps(third)}\n{json.dumps(first)}\n")
    batch.write_input(map(build_line, "dabc"))
    assert [result["custom_id"] for result in batch.run(server)] == list("cadb") and batch.num_sent == 2


def test_a_row_can_be_inserted_before_invalid_lines(server, batch):
    batch.write_input([build_line("a"), "{", "{"])
    batch.run(server)
    batch.write_input([build_line("b"), build_line("a"), "{", "{"])
    assert [result["custom_id"] for result in batch.run(server)] == ["a", None, None, "b"]


@pytest.mark.parametrize(
    ("edit_output", "line", "settings", "expected_message"),
    [
        (lambda content: b"notes", build_line("a"), "model", "line 1 is not a result"),
        (lambda content: build_line("a").encode(), build_line("a"), "model", "line 1 is not a result"),
        (lambda content: content[:60] + b"\n" + content, build_line("a"), "model", "line 1 is not a result"),
        (lambda content: content * 2, build_line("a"), "model", "line 2 .* is repeated"),
        (lambda content: content + content[:60], build_line("a", n=2), "model", "has changed"),
        (lambda content: content, build_line("a"), "other model", "another model"),
    ],
)
def test_an_unrelated_output_file_is_refused_and_unchanged(
    batch, edit_output, line, settings, expected_message
):
    batch.write_input([build_line("a")])
    batch.write_empty_results()
    batch.output_path.write_bytes(content := edit_output(batch.output_path.read_bytes()))
    batch.write_input([line])
    with pytest.raises(UserError, match=expected_message):
        batch.run(None, settings)
    assert batch.output_path.read_bytes() == content


def test_two_runs_cannot_share_an_output_file(batch):
    batch.write_input([build_line("a")])
    with (
        batch.open_index() as index,
        closing(ResultFile(batch.output_path, "model", index)),
        pytest.raises(UserError, match="another process"),
    ):
        batch.run(None)


@pytest.mark.parametrize("lines", [[build_line("a"), build_line("c")], [build_line("a")]])
def test_an_input_that_changes_during_the_run_is_an_error(batch, lines):
    batch.write_input(map(build_line, "ab"))
    with batch.open_index() as index, pytest.raises(UserError, match="changed during the run"):
        batch.write_input(lines)
        list(index.read_pending_rows())


def test_an_image_that_is_deleted_during_the_run_gets_an_error(batch):
    read_rows = partial(build_image_rows, batch.input_path.parent, {"deleted.png": 70}, "Describe it.", {})
    with (
        closing(RowIndex(read_rows)) as index,
        closing(ResultFile(batch.output_path, "model", index)) as output,
    ):
        run_pending_rows(index, output, post_json=None, max_concurrency=1, max_bytes=1)
    result = json.loads(batch.output_path.read_text())
    assert result["error"]["message"] == "deleted.png: No such file or directory"


def test_memory_does_not_grow_with_the_number_of_rows(batch):
    batch.write_input(build_line(str(index)) for index in range(5000))
    tracemalloc.start()
    try:
        batch.write_empty_results()
        batch.write_empty_results()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert batch.output_path.read_bytes().count(b"\n") == 5000 and peak_bytes < 500_000
