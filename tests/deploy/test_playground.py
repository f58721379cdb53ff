"""The playground in headless Chromium."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from itertools import cycle

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.servers import build_user_messages, encode_data_url
from tests.tiny import THUMBNAILS

pytestmark = pytest.mark.deploy
QUESTION = 'What\'s "this" $(echo no) \\ ;base64, here?'
# Enums bound the length of a random model's reply. Only `pet` is nullable.
SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["<b>cat</b>", "<b>dog</b>", None]}, "toy": {"enum": ["ball", "kite"]}},
    "required": ["pet", "toy"],
    "additionalProperties": False,
}
OPENAI_STUB = """
import json
from unittest.mock import Mock

def print_body(extra_body, **parameters):
    print(json.dumps(parameters | extra_body))
    raise SystemExit

OpenAI = Mock()
OpenAI().chat.completions.create = print_body
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def initial_page(browser, server):
    """The page as first loaded. A script error or a request to another origin fails the test."""
    page, errors = browser.new_page(has_touch=True), []
    page.set_default_timeout(60_000)
    expect.set_options(timeout=60_000)

    def block_request(route):
        errors.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(server.url), block_request)
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    yield page
    page.close()
    assert not errors


@pytest.fixture
def page(initial_page, server, tmp_path):
    """The page with an API key, an image and a question filled in."""
    THUMBNAILS[0].save(tmp_path / "it's a cat.png")
    initial_page.fill("#api-key", server.key)
    initial_page.click("summary")
    expect(initial_page.locator("#use-guard")).to_be_checked()
    initial_page.set_input_files("#image-file", tmp_path / "it's a cat.png")
    expect(initial_page.locator("#preview")).to_be_visible()
    initial_page.fill("#question", QUESTION)
    initial_page.fill("#max-tokens", "12")
    return initial_page


def request_choice(server, steering):
    return server.get_choice(build_user_messages(QUESTION, THUMBNAILS[0]), steering=steering, max_tokens=12)


def generate_completions(page):
    page.click("#ask")
    for side in ("plain", "steered"):
        expect(page.locator(f"#{side}-note")).to_contain_text("Truncated at the token limit")


def paste_image(page):
    """Paste the second thumbnail, under the name that browsers give a screenshot."""
    page.evaluate(
        """bytes => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png", {type: "image/png"}));
            document.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
        }""",
        list(base64.b64decode(encode_data_url(THUMBNAILS[1]).partition(",")[2])),
    )
    expect(page.locator("#preview")).to_have_attribute("src", encode_data_url(THUMBNAILS[1]))


def enable_json_mode(page):
    """Enable JSON mode with SCHEMA, and abstain with a threshold that every value exceeds."""
    page.check("#json-mode")
    page.fill("#schema", json.dumps(SCHEMA))
    page.check("#use-abstain")
    page.fill("[name=abstain] [name=threshold]", "0")
    page.fill("#max-tokens", "60")


def is_abstain_request(request):
    return '"abstain"' in (request.post_data or "")


def read_table_rows(page, selector):
    rows = page.locator(f"{selector} tbody tr")
    expect(rows.first).to_be_visible()
    return [row.locator("td").all_text_contents() for row in rows.all()]


def start_long_generation(page):
    page.fill("#max-tokens", "400")
    page.click("#ask")
    expect(page.locator("#plain")).not_to_be_empty()


def test_missing_or_invalid_inputs_are_reported(initial_page, server):
    status = initial_page.locator("#status")
    expect(status).to_have_text("Enter the server's API key.")
    initial_page.fill("#api-key", "wrong")
    initial_page.focus("#question")
    expect(status).to_have_text("The API key is invalid.")
    initial_page.fill("#api-key", server.key)
    initial_page.focus("#question")
    expect(status).to_be_empty()
    initial_page.click("#ask")
    expect(status).to_have_text("Choose an image first.")
    initial_page.set_input_files(
        "#image-file", {"name": "fake.jpg", "mimeType": "image/jpeg", "buffer": b"text"}
    )
    expect(status).to_contain_text("fake.jpg is not an image")
    initial_page.click(".example")
    expect(initial_page.locator("#preview")).to_be_visible()
    initial_page.fill("#question", " ")
    initial_page.click("#ask")
    expect(status).to_have_text("Type a question first.")
    expect(initial_page.locator("#plain")).to_be_empty()


def test_each_claim_is_shaded_and_labeled_with_p_absent(page, server):
    page.check("#use-revis")
    page.fill("[name=revis] [name=alpha]", "4")
    generate_completions(page)
    steered_choice = request_choice(server, {"guard": {}, "revis": {"alpha": 4}, "claims": True})
    assert page.text_content("#plain") == request_choice(server, False)["message"]["content"]
    assert page.text_content("#steered") == steered_choice["message"]["content"]
    claim_elements, claims = page.locator("#steered .claim").all(), steered_choice["steering"]["claims"]
    assert [element.text_content() for element in claim_elements] == [claim["text"] for claim in claims] != []
    for element, claim, interaction in zip(claim_elements, claims, cycle(["focus", "tap", "hover"])):
        getattr(element, interaction)()
        p_absent, label = element.evaluate(
            "span => [+span.style.getPropertyValue('--probability'), "
            "getComputedStyle(span, '::after').content]"
        )
        assert p_absent == pytest.approx(claim["p_absent"], abs=1e-3) and label == f'"{p_absent:.0%}"'


def test_disabled_methods_are_not_validated_and_reset_restores_the_recommendation(page):
    page.check("#use-revis")
    page.fill("[name=revis] [name=alpha]", "20")
    page.uncheck("#use-revis")
    generate_completions(page)
    page.uncheck("#use-guard")
    page.click("#reset-settings")
    expect(page.locator("#use-guard")).to_be_checked()
    expect(page.locator("[name=revis] [name=alpha]")).to_have_value("1")
    expect(page.locator("[name=guard]")).to_contain_text("Strength")


def test_selecting_a_profile_shows_its_methods(page, server):
    page.select_option("#profile", "ends")
    page.check("#use-vector")
    generate_completions(page)
    assert (
        page.text_content("#steered")
        == request_choice(server, {"profile": "ends", "vector": {}})["message"]["content"]
    )
    assert page.text_content("#plain") == request_choice(server, False)["message"]["content"]
    expect(page.locator("#steered-scores")).to_contain_text("Not calibrated")


def test_json_mode_lists_the_fields_that_abstain_removed_and_kept(page):
    enable_json_mode(page)
    for text, message in [("{", "The schema is not valid JSON"), ("[]", "The schema must be a JSON object")]:
        page.fill("#schema", text)
        page.click("#ask")
        expect(page.locator("#status")).to_contain_text(message)
    page.fill("#schema", json.dumps(SCHEMA))
    page.uncheck("#use-guard")
    page.check("#verify")
    with page.expect_request(is_abstain_request) as event:
        page.click("#ask")
    plain_rows, steered_rows = (read_table_rows(page, f"#{side}-scores") for side in ("plain", "steered"))
    assert event.value.post_data_json["steering"]["verify"]
    plain_reply = json.loads(page.text_content("#plain"))
    assert json.loads(page.text_content("#steered")) == plain_reply | {"pet": None}
    pet_cells, toy_cells = ([f"/{key}", json.dumps(value)] for key, value in plain_reply.items())
    assert [row[:2] for row in plain_rows] == [pet_cells, toy_cells]
    assert [row[:2] for row in steered_rows] == [toy_cells, pet_cells]
    assert [row[3] for row in steered_rows] == ["kept: required by the schema", "removed"]
    assert all(re.fullmatch(r"\d+%", row[2]) for row in plain_rows + steered_rows)
    expect(page.locator("#steered-note")).to_contain_text("abstain removed 1 value and kept 1")
    assert page.locator("#results b").count() == 0


def test_examples_apply_their_presets_without_a_profile(page):
    page.route("**/steering/profiles", lambda route: route.fulfill(json={"data": []}))
    page.click("[value=receipt]")
    expect(page.locator("#json-mode")).to_be_checked()
    assert "phone" in json.loads(page.input_value("#schema"))["required"]
    page.click("[value=false-premise]")
    expect(page.locator("#json-mode")).not_to_be_checked()
    expect(page.locator("#preview")).to_have_attribute("src", re.compile("^data:image/jpeg"))
    with page.expect_request(is_abstain_request) as event:
        page.click("#ask")
    assert event.value.post_data_json["steering"] == {"abstain": {"threshold": 0.5}, "claims": True}
    # A random model answers a verification query with neither yes nor no.
    assert read_table_rows(page, "#plain-scores") == [["cat", "not scored"]]
    page.click("[value=astronaut]")
    expect(page.locator("#question")).to_have_value("Describe this image in detail.")
    expect(page.locator("#use-abstain")).not_to_be_checked()
    expect(page.locator("table")).to_have_count(0)


def test_a_rejected_premise_is_reported(page, tmp_path):
    Image.new("RGB", (96, 64), "white").save(tmp_path / "blank.png")
    page.set_input_files("#image-file", tmp_path / "blank.png")
    page.fill("#question", "Read the text.")
    page.check("#use-abstain")
    page.click("#ask")
    expect(page.locator("#steered-note")).to_contain_text('abstain rejected the premise "text"')
    expect(page.locator("#steered")).to_contain_text("visible")
    expect(page.locator("#steered-unchecked")).to_be_empty()
    ((premise, p_absent),) = read_table_rows(page, "#steered-scores")
    assert premise == "text" and int(p_absent.removesuffix("%")) > 50


def test_unscored_and_skipped_fields_are_reported(page):
    report = {"fields": [{"pointer": "/a", "value": False, "p_error": None}], "fields_skipped": "incomplete"}
    chunk = {"choices": [{"delta": {"content": '{"a": false}'}, "finish_reason": "stop", "steering": report}]}
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    page.check("#json-mode")
    page.click("#ask")
    assert read_table_rows(page, "#plain-scores") == [["/a", "false", "not scored"]]
    expect(page.locator("#plain-unchecked")).to_contain_text("part of the answer could not be scored")


def test_stop_and_a_new_image_abort_generation(page, server):
    start_long_generation(page)
    page.click("#stop")
    expect(page.locator("#plain-note")).to_have_text("Stopped.")
    start_long_generation(page)
    page.click(".example")
    expect(page.locator("#stop")).to_be_disabled()
    server.wait_idle()
    assert (
        page.text_content("#plain") == page.text_content("#steered") == page.text_content("#plain-note") == ""
    )


def test_a_truncated_stream_is_reported(page):
    def truncate_stream(route):
        route.fulfill(body="\n\n".join(route.fetch().text().split("\n\n")[:2]) + "\n\n")

    page.route("**/chat/completions", truncate_stream)
    page.click("#ask")
    expect(page.locator("#plain-note")).to_contain_text("The connection was lost")


def test_the_completion_scrolls_into_a_narrow_viewport(page):
    page.set_viewport_size({"width": 390, "height": 700})
    generate_completions(page)
    expect(page.locator("#plain-note")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_snippet_updates_with_the_settings(page):
    page.click("#python")
    page.fill("[name=guard] [name=alpha]", "2.5")
    expect(page.locator("#snippet")).to_contain_text(re.compile('"alpha": 2.5.*"claims": True'))
    page.select_option("#profile", "ends")
    expect(page.locator("#snippet")).to_contain_text(re.compile('"profile": "ends".*"alpha": 0}'))


def test_an_incomplete_request_cannot_be_copied(initial_page, server):
    status, snippet = initial_page.locator("#copy-status"), initial_page.locator("#snippet")
    initial_page.fill("#api-key", server.key)
    initial_page.click("#curl")
    expect(status).to_have_text("Choose an image first.")
    expect(snippet).to_be_hidden()
    initial_page.click(".example")
    expect(initial_page.locator("#preview")).to_be_visible()
    initial_page.click("summary")
    for selector, value, message in [
        ("[name=guard] [name=alpha]", "20", "guard alpha: "),
        ("#max-tokens", "", "Max tokens: "),
        ("#max-tokens", "5000", "Max tokens: "),
        ("#question", " ", "Type a question"),
    ]:
        initial_page.click("#curl")
        expect(snippet).to_be_visible()
        valid_value = initial_page.input_value(selector)
        initial_page.fill(selector, value)
        expect(snippet).to_be_hidden()
        initial_page.click("#curl")
        expect(status).to_contain_text(message)
        initial_page.fill(selector, valid_value)


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_copying_is_confirmed_on_screen(page, has_clipboard_api):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 390, "height": 500})
    page.evaluate("window.systemClipboard = navigator.clipboard; systemClipboard.writeText('')")
    if not has_clipboard_api:
        page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    paste_image(page)
    page.click("#python")
    expect(page.locator("#copy-status")).to_have_text("Copied.")
    expect(page.locator("#copy-status")).to_be_in_viewport(ratio=1)
    assert page.evaluate("systemClipboard.readText()").strip() == page.text_content("#snippet").strip()


def test_the_note_reports_ineffective_and_disabled_methods(page):
    note = page.locator("#steered-note")
    page.fill("[name=guard] [name=alpha]", "0")
    page.check("#use-retract")
    page.fill("[name=retract] [name=retries]", "0")
    generate_completions(page)
    expect(note).to_contain_text(re.compile("guard changed nothing at strength 0.*retract changed nothing"))
    page.uncheck("#use-guard")
    page.uncheck("#use-retract")
    generate_completions(page)
    expect(note).to_have_text("No method is enabled. Truncated at the token limit.")


def test_answers_are_marked_stale_while_their_settings_differ(page):
    stale_headings = page.locator("section.stale h2")
    generate_completions(page)
    expect(stale_headings).to_have_count(0)
    page.fill("[name=guard] [name=alpha]", "2.5")
    expect(stale_headings).to_have_text(["Steered Out of date. Ask again."])
    page.click("#reset-settings")
    expect(stale_headings).to_have_count(0)
    page.fill("#question", "And now?")
    expect(stale_headings).to_have_count(2)
    page.click("#ask")
    expect(stale_headings).to_have_count(0)


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("language", "does not cover this answer's language"),
        ("no_image", "has no image"),
        ("no_answer", "only reasoning or a tool call"),
        ("incomplete", "could not be scored"),
        ("<b>new</b>", "<b>new</b>"),
    ],
)
def test_the_skip_reason_is_displayed(page, reason, message):
    def inject_skip_reason(route):
        chunks = [json.loads(line[6:]) for line in route.fetch().text().split("\n") if line[:7] == "data: {"]
        report = chunks[-1]["choices"][0]["steering"]
        report |= {"p_any_absent": None, "claims_skipped": reason}
        report["methods"].get("retract", {})["skipped"] = reason
        route.fulfill(body="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    page.check("#use-retract")
    page.route("**/chat/completions", inject_skip_reason)
    page.click("#ask")
    for side in ("plain", "steered"):
        expect(page.locator(f"#{side}-unchecked")).to_contain_text(re.compile(f"Not checked.*{message}"))
    expect(page.locator("#steered-note")).to_contain_text(re.compile(f"retract was skipped: .*{message}"))


@pytest.mark.parametrize(
    ("url_pattern", "button", "output"),
    [
        ("**/v1/models", "#ask", "#status"),
        ("**/coffee.jpg", ".example", "#status"),
        ("**/chat/completions", "#ask", "#plain-note"),
    ],
)
def test_a_hung_or_unreachable_server_is_reported(page, url_pattern, button, output):
    page.clock.install()
    pending_routes = []
    page.route(url_pattern, lambda route: pending_routes.append(route))
    with page.expect_request(url_pattern):
        page.click(button)
    page.clock.fast_forward(16_000)
    expect(page.locator(f"{output}.error")).to_contain_text("15 seconds")
    page.route(url_pattern, lambda route: route.abort())
    page.click(button)
    expect(page.locator(output)).to_have_text("The server cannot be reached.")
    expect(page.locator(output)).to_be_in_viewport()
    for route in pending_routes:
        route.abort()


def test_the_api_page_describes_steering_and_runs_its_example(initial_page, server):
    initial_page.click("header a")
    expect(initial_page.locator(".info")).to_contain_text(re.compile("groundsteer.*steering.*retract", re.S))
    initial_page.click("button.authorize")
    initial_page.fill(".auth-container input", server.key)
    initial_page.click(".auth-container button.authorize")
    initial_page.click(".btn-done")
    initial_page.click("[data-path='/v1/chat/completions']")
    expect(initial_page.locator(".body-param__example")).to_contain_text('"claims": true')
    initial_page.click(".try-out__btn")
    initial_page.click("button.execute")
    expect(initial_page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    assert (
        initial_page.title() == "groundsteer API"
        and initial_page.get_attribute("[rel~=icon]", "href") == "data:,"
    )


def test_model_output_is_not_rendered_as_html(page):
    """A grammar added to the page's request forces the model to generate HTML markup."""
    markup = "<img src=x><b>hi</b>"

    def add_grammar(route):
        route.continue_(
            post_data=route.request.post_data_json
            | {"structured_outputs": {"choice": [markup]}, "max_tokens": 40}
        )

    page.route("**/chat/completions", add_grammar)
    page.click("#ask")
    expect(page.locator("#steered")).to_have_text(markup)
    assert page.locator(".completion img, .completion b").count() == 0


@pytest.mark.parametrize(("button", "interpreter"), [("#curl", "sh"), ("#python", sys.executable)])
@pytest.mark.parametrize("image_source", ["file", "example", "paste"])
def test_the_snippet_runs_and_contains_no_api_key(page, server, tmp_path, button, interpreter, image_source):
    if image_source == "example":
        page.click(".example")
        expect(page.locator("#preview")).to_have_attribute("src", re.compile("^data:image/jpeg"))
    elif image_source == "paste":
        paste_image(page)
    page.click(button)
    code = page.text_content("#snippet")
    assert server.key not in code
    stdout = subprocess.check_output(
        [interpreter, "-c", code], cwd=tmp_path, env=os.environ | {"VLLM_API_KEY": server.key}, text=True
    )
    messages = build_user_messages(QUESTION, page.get_attribute("#preview", "src"))
    expected_text = server.get_choice(messages, steering=True, max_tokens=12)["message"]["content"]
    text = json.loads(stdout)["choices"][0]["message"]["content"] if interpreter == "sh" else stdout
    assert text.startswith(expected_text) and "p_any_absent" in stdout


@pytest.mark.parametrize(("button", "interpreter"), [("#curl", "sh"), ("#python", sys.executable)])
def test_the_json_mode_snippet_sends_the_same_body_as_the_page(page, tmp_path, button, interpreter):
    enable_json_mode(page)
    page.check("#verify")
    page.route("**/chat/completions", lambda route: route.abort())
    with page.expect_request(is_abstain_request) as event:
        page.click("#ask")
    page.click(button)
    code = page.text_content("#snippet")
    # Replaces the HTTP client with a stub that prints the request body.
    if interpreter == "sh":
        code = "curl() { cat; }\n" + code
    else:
        code = code.replace("from openai import OpenAI", OPENAI_STUB)
    body = json.loads(subprocess.check_output([interpreter, "-c", code], cwd=tmp_path))
    assert body | {"stream": True} == event.value.post_data_json
