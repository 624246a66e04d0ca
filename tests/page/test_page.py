"""The page, in Chromium, against a real server with a key and two models.

One follows a script, under Qwen3.5's template. The other is Granite, while it pages.
"""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import GRANITE, wait_for
from moe_converter.repository import convert
from moe_infinity.config import Config
from scripted import save_scripted
from serving import KEY, serve

MARKDOWN = """## Plan

Use **bold *and* more**, `a < b`, snake_case_name, 2 * 3 * 4 and [a link](https://example.org/a_(b)).

3. first
   - inner
4. second

| name | value |
|---|---|
| `x` | a \\| b |

> quoted

```python
def f():  # <b>
    return "*"
```"""
HOSTILE = """<script>window.ran = 1</script><img src=x onerror="window.ran = 1">
[a](javascript:window.ran=1) [b](data:text/html,x) ![c](https://example.org/leak.png)
[d](https://example.org/"onclick="window.ran=1)

```"><img src=x onerror=window.ran=1>
</code></pre><iframe src="/"></iframe>
```"""
LONG = "Sum this up: " + "The quick brown fox jumps over the lazy dog. " * 500
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    said = {"MARKDOWN": MARKDOWN, "HOSTILE": HOSTILE, "CAPITAL": "Paris.", "RIVER": "The Seine."}
    save_scripted(folder / "scripted", "Qwen3.5-4B", [list(said.items())], 2048)
    convert(
        str(folder / "scripted"), Config(memory_limit="1GiB", offload_path=None), folder / "models"
    )
    convert(GRANITE, Config(memory_limit="1536MiB", offload_path=None), folder / "models")
    with serve(
        "scripted", "--model-repository", folder / "models", "--api-key", KEY, openai=True
    ) as made:
        yield made


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install chromium, as `make test` does"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as made,
    ):
        yield made


@pytest.fixture
def page(browser, served):
    """Past the key's dialog. It may ask no other host, and break no rule of its own policy."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, problems = context.new_page(), []
        page.requests = []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda x: "Failed to load resource" in x.text or problems.append(x.text))
        page.goto(served.gateway)
        give_key(page, KEY)
        page.get_by_label("Model").select_option("scripted")
        yield page
        assert not problems
        assert all(request.url.startswith(served.gateway) for request in page.requests)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.get_by_label("Answer").last


def answered(page, text):
    answer = send(page, text)
    expect(answer.get_by_role("button", name="Retry")).to_be_visible()
    return answer


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def bodies(page):
    return [x.post_data_json for x in page.requests if x.url.endswith("/chat/completions")]


def test_conversations_survive_a_reload(page):
    answered(page, "CAPITAL")
    second = answered(page, "RIVER")
    expect(second.locator(".facts")).to_have_text(
        re.compile(r"tokens .* \d+ of \d+ prompt tokens cached")
    )
    assert [x["content"] for x in bodies(page)[-1]["messages"]] == ["CAPITAL", "Paris.", "RIVER"]
    button(page, "New chat").click()
    answered(page, "RIVER again")
    page.reload()
    expect(page.locator(".prose")).to_have_text(["The Seine."])
    expect(page.get_by_label("Model")).to_have_value("scripted")
    button(page, "CAPITAL").click()
    expect(page.locator(".prose")).to_have_text(["Paris.", "The Seine."])
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete CAPITAL").click()
    page.reload()
    expect(page.locator("#chat-list .title")).to_have_text(["RIVER again"])


def test_settings_an_edit_and_a_retry(page):
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("50")
    button(page, "Done").click()
    answered(page, "CAPITAL")
    answered(page, "And?")
    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("RIVER")
    page.keyboard.press("Enter")
    expect(page.locator(".prose")).to_have_text(["The Seine."])
    with page.expect_response("**/chat/completions"):
        button(page, "Retry").click()
    expect(page.locator(".prose")).to_have_text(["The Seine."])
    *_, edited, retried = bodies(page)
    assert edited == retried
    assert (edited["temperature"], edited["max_tokens"], "top_p" in edited) == (0, 50, False)
    assert [x["content"] for x in edited["messages"]] == ["Be brief.", "RIVER"]


def test_markdown_and_folded_reasoning(page):
    answer = answered(page, "MARKDOWN")
    prose = answer.locator(".prose")
    for selector, texts in {
        "h2": ["Plan"],
        "strong": ["bold and more"],
        "em": ["and"],
        "p > code": ["a < b"],
        "a[href='https://example.org/a_(b)']": ["a link"],
        "ol[start='3'] > li > p": ["first", "second"],
        "ol ul > li": ["inner"],
        "td": ["x", "a | b"],
        "blockquote": ["quoted"],
        "pre .keyword": ["def", "return"],
    }.items():
        assert prose.locator(selector).all_text_contents() == texts, selector
    assert "snake_case_name, 2 * 3 * 4 and" in prose.text_content()
    assert prose.locator("pre").text_content() == 'def f():  # <b>\n    return "*"'
    expect(answer.get_by_text("Hm.")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("Hm.")).to_be_visible()


def test_hostile_text_stays_text(page):
    answered(page, f"{HOSTILE} HOSTILE")
    for _ in range(2):
        expect(page.locator(".prose")).to_contain_text("<script>window.ran = 1</script><img src=x")
        expect(page.locator(".user .text")).to_contain_text("<script>window.ran = 1</script>")
        assert page.locator("body :is(script, img, iframe, [onclick], [onerror])").count() == 0
        links = page.locator(".prose a").evaluate_all("all => all.map(a => a.protocol + a.rel)")
        assert links == ["https:noopener noreferrer"] * 2
        assert page.evaluate("window.ran") is None
        page.reload()


def test_no_text_hangs_or_breaks_the_renderer(page):
    """Each piece is repeated as a looping model would, and every start of an answer is shown."""
    pieces = "> ", "- ", "*a ", "**a ", "_a ", "[", "[a](", "`", "`a``", "|-", "http://", "1. ", " "
    script = """async ([texts, whole]) => {
        const { showMarkdown } = await import("/page/markdown.js");
        const shown = (text, parent = document.createElement("div")) => {
            showMarkdown(parent, text);
            return parent;
        };
        texts.forEach((text) => shown(text));
        const streamed = shown("");
        for (let end = 0; end <= whole.length; end++) shown(whole.slice(0, end), streamed);
        return streamed.isEqualNode(shown(whole));
    }"""
    assert page.evaluate(
        script, [[x * 10_000 + end for x in pieces for end in ("", "x")], MARKDOWN]
    )


def test_errors_are_shown_and_lose_nothing(page):
    refused = answered(page, "word " * 3000)
    expect(refused.get_by_role("alert")).to_contain_text("context length exceeded")
    button(page, "New chat").click()
    page.context.set_offline(True)
    expect(answered(page, "CAPITAL").get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    button(page, "Retry").click()
    expect(page.locator(".prose")).to_have_text(["Paris."])


def test_a_wrong_key_is_asked_for_again_and_none_is_kept_unasked(page):
    assert KEY not in page.evaluate("JSON.stringify(localStorage)")
    page.evaluate("sessionStorage.clear()")
    page.reload()
    give_key(page, "wrong")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    give_key(page, KEY)
    expect(answered(page, "CAPITAL")).to_contain_text("Paris.")


def test_a_prefill_shows_its_progress_and_can_be_stopped(page, served):
    page.get_by_label("Model").select_option(GRANITE)
    answer = send(page, LONG)
    progress = re.compile(r"Reading the prompt: [1-9][\d,]* of 5,\d+ tokens, \d+ (s|min) left")
    expect(answer).to_contain_text(progress)
    assert 0 < answer.get_by_role("progressbar").evaluate("bar => bar.position") < 1
    page.keyboard.press("Escape")
    expect(answer.locator(".facts")).to_have_text("Stopped")
    wait_for(lambda: re.search(r"cancelled; 5\d+ prompt tokens", served.log), 120)


def test_the_map_follows_paging_and_a_stopped_answer_is_kept(page, served):
    page.get_by_label("Model").select_option(GRANITE)
    button(page, "Settings").click()
    page.get_by_label("Temperature").fill("0")  # so that the answer is a long one
    button(page, "Done").click()
    answer = send(page, "Write a long tutorial on sorting in Python, with lists and code.")
    expect(page.locator("#expert-count")).to_have_text("24 layers down, 32 across")
    paging = r"[1-9]\d* just read, [1-9]\d* in use, [1-3]\d\d cached, [4-6]\d\d on disk"
    expect(page.locator("#map")).to_have_attribute("aria-label", re.compile(paging))
    expect(page.locator("#advice")).to_contain_text("% of the time: ")
    expect(page.locator("#memory-total")).to_have_text("1.5 GiB")
    picture = "() => document.getElementById('map').toDataURL()"
    before = page.evaluate(picture)
    wait_for(lambda: page.evaluate(picture) != before, 120)
    expect(answer.locator(".facts")).to_contain_text("tokens/s")
    button(page, "Stop").click()
    expect(answer.locator(".facts")).to_contain_text(re.compile(r"Stopped · [\d.]+ tokens/s"))
    kept = answer.locator(".prose").text_content()
    page.reload()
    expect(page.locator(".prose")).to_have_text(kept)
    wait_for(lambda: served.metric("moe_batch_size") == 0, 60)


def test_a_closed_panel_asks_nothing(page):
    expect(page.locator("#memory-total")).to_have_text("1.0 GiB")
    button(page, "Engine").click()
    page.wait_for_timeout(200)
    page.requests.clear()
    page.wait_for_timeout(2500)
    assert not page.requests


@pytest.mark.parametrize(("scheme", "colour"), [("light", "255, 255, 255"), ("dark", "21, 23, 28")])
def test_a_phone_s_width_by_keyboard(page, scheme, colour):
    def tab_to(name):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {name}")

    def overflows():
        boxes = (
            "[document.documentElement, ...document.querySelectorAll('#scroller, aside, dialog')]"
        )
        return page.evaluate(f"{boxes}.some(box => box.scrollWidth > box.clientWidth)")

    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme=scheme)
    expect(page.locator("body")).to_have_css("background-color", f"rgb({colour})")
    answered(page, "MARKDOWN " + "x" * 200)
    assert not overflows()
    for name, shown in (("Engine", "#map"), ("Chats", "#new-chat"), ("Settings", "#settings")):
        tab_to(name)
        expect(page.locator(shown)).to_be_visible()
        assert not overflows()
    page.keyboard.press("Escape")
    tab_to("New chat")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
