"""The page at `/`, in real Chromium."""

import json
import shlex
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.fronts import fronting
from tests.support.server import STORY, server_process, user
from tests.support.valkey_server import ValkeyServer, needs_valkey

pytestmark = pytest.mark.browser

expect.set_options(timeout=60_000)  # It only ends a hang.


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Open a server's page. Afterwards, check that no script failed and nothing else was asked."""
    page, failures, requests, urls = browser.new_page(), [], [], []
    page.on("pageerror", lambda error: failures.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(server, with_token=True):
        urls.append(getattr(server, "url", server))
        page.goto(getattr(server, "page_url", server) if with_token else urls[-1])
        return page

    yield open_page
    page.close()
    assert failures == []
    assert [url for url in requests if not url.startswith((*urls, "data:"))] == []


def prefill(server, prompt, key=None):
    server.post("/v1/completions", key, prompt=prompt, max_tokens=0)


def test_the_tree_follows_the_cache(new_server, visit):
    server = new_server()
    page = visit(server)
    expect(page.locator("#empty")).to_be_visible()

    for ending in ("AAA", "BBBB", "CC"):
        prefill(server, STORY + ending)
    pin = server.post("/v1/cache/pins", prompt=STORY + "AAA")

    trunk, twig = (page.locator("#tree tr", has_text=text) for text in (STORY, "AAA"))
    expect(twig.locator(".pinned")).to_be_visible()
    expect(page.locator("#tree tr")).to_have_count(4)
    expect(trunk.locator(".tokens")).to_have_text(str(pin["prompt_tokens"] - 3))
    assert int(trunk.locator(".hits").inner_text()) >= 2
    expect(page.locator("#tree tr", has_text="BBBB").locator(".pinned")).to_have_count(0)
    expect(page.locator("#memory")).to_have_text(
        f"{server.engine.stats().memory_used / 1000:.0f} kB"
    )
    trunk.locator("button").click()
    expect(trunk.locator("button")).to_have_attribute("aria-expanded", "true")


def test_the_box_shows_what_would_hit_and_why_not_more(new_server, visit):
    server = new_server()
    prefill(server, STORY + "AAA")
    server.post("/v1/chat/completions", messages=user("HELLO"), max_tokens=0)
    page = visit(server)

    page.fill("#prompt", STORY + "AZZ")
    expect(page.locator("#cached-text")).to_have_text(STORY + "A")
    expect(page.locator("#new-text")).to_have_text("ZZ")
    expect(page.locator("#verdict")).to_contain_text("diverged")

    page.select_option("#kind", "json")
    expect(page.locator("#verdict")).to_have_text("This prompt cannot be read")
    page.fill("#prompt", json.dumps({"messages": user("HELP"), "temperature": 0}))
    expect(page.locator("#cached-text")).to_have_text("<|im_start|>user HEL")


def test_prompt_text_stays_text(new_server, visit):
    markup = '<img src="/x" onerror="document.title=1"><script>document.title=2</script><b>&amp;'
    server = new_server()
    prefill(server, markup + "<u>")
    page = visit(server)

    page.fill("#prompt", markup + "<s>")

    expect(page.locator("#tree .text")).to_have_text(markup + "<u>")
    expect(page.locator("#split")).to_have_text(markup + "<s>")
    assert page.locator("main img, main script, main u, main s, #tree b").count() == 0
    assert page.title() == "kvgrove"


def test_a_key_shows_its_own_prompts_only(new_server, visit):
    server = new_server(keys=("key-a", "key-b"))
    prefill(server, "OF A", "key-a")
    prefill(server, "OF B", "key-b")
    page = visit(server, with_token=False)

    page.fill("#key", "wrong")
    page.press("#key", "Enter")
    expect(page.locator("#key-error")).to_contain_text("does not know")
    page.fill("#key", "key-b")
    page.press("#key", "Enter")

    expect(page.locator("#tree .text")).to_have_text("OF B")
    assert "OF A" not in page.content()


def test_without_its_token_the_page_shows_no_prompt(new_server, visit):
    server = new_server()
    prefill(server, "SECRET")

    page = visit(server, with_token=False)

    expect(page.locator("#token-error")).to_contain_text("token")
    expect(page.locator("#key")).to_be_hidden()
    assert "SECRET" not in page.content()


def test_a_key_sees_none_of_the_totals_over_all_keys(new_server):
    server = new_server(keys=("key-a", "key-b"))
    prefill(server, "OF A", "key-a")

    def memory_of(key):
        headers = {"Authorization": f"Bearer {key}"}
        return server.http.get("/page/state", headers=headers).json()["memory_used"]

    assert memory_of("key-b") == 0 < memory_of("key-a")


def row(page, text):
    return page.locator("#tree tr", has_text=text)


def test_focus_and_a_selection_last_while_requests_arrive(new_server, visit):
    server = new_server()
    prefill(server, "FIRST ONE")
    prefill(server, "SECOND ONE")
    page = visit(server)
    button = row(page, "FIRST").locator("button")
    button.focus()
    button.evaluate("b => getSelection().setBaseAndExtent(b.firstChild, 0, b.firstChild, 5)")

    for prompt in ("FIRST TWO", *["SECOND TWO"] * 5, "THIRD"):  # It splits, and is outranked.
        prefill(server, prompt)

    expect(page.locator("#tree tr")).to_have_count(7)
    expect(button).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "FIRST"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(":focus")).to_have_attribute("aria-expanded", "true")
    page.keyboard.press("ArrowUp")
    expect(button).to_be_focused()


def test_a_click_lands_though_rows_arrive_above_it(new_server, visit):
    server = new_server()
    prefill(server, "ABC")
    page = visit(server)
    expect(row(page, "ABC")).to_be_visible()
    prefill(server, "XYZ")
    button = row(page, "XYZ").locator("button")
    button.hover()

    page.mouse.down()
    prefill(server, "ABD")
    expect(page.locator("#reused-note")).to_have_text("2 of 9")
    page.mouse.up()

    expect(page.locator("#tree tr")).to_have_count(4)
    expect(button).to_have_attribute("aria-expanded", "true")


def test_focus_stays_in_the_tree_when_its_row_is_evicted(new_server, visit):
    server = new_server()
    server.post("/v1/cache/pins", prompt="KEPT")
    prefill(server, "GONE")
    page = visit(server)
    row(page, "GONE").locator("button").focus()

    server.engine.clear()

    expect(row(page, "KEPT").locator("button")).to_be_focused()


def test_rows_show_whole_characters_their_direction_and_a_true_size(new_server, visit):
    server = new_server()
    for prompt in ("Mood: 😀 great", "Mood: 😡 awful", "שלום עולם"):
        prefill(server, prompt)
    page = visit(server)
    page.fill("#prompt", "Mood: 😢")

    expect(page.locator("#new-text")).to_have_text("😢")
    texts = page.locator("#tree .text").all_text_contents()
    assert set(texts) == {"Mood: ", "😀 great", "😡 awful", "שלום עולם"}
    assert "\ufffd" not in page.content()
    expect(row(page, "שלום").locator("button")).to_have_css("direction", "rtl")
    tokens = int(row(page, "Mood").locator(".tokens").inner_text())
    expect(row(page, "Mood").locator(".size")).to_have_text(f"{tokens * 512 / 1000:.1f} kB")
    expect(page.locator("#legend")).to_contain_text("Green branches have been reused")


def test_one_of_several_like_branches_opens(new_server, visit):
    server = new_server()
    for prompt in ("AX the end", "AY", "BX the end", "BY"):
        prefill(server, prompt)
    page = visit(server)

    row(page, "X the end").first.locator("button").click()
    prefill(server, "C")

    expect(page.locator("#tree tr")).to_have_count(7)
    expect(page.locator("#tree [aria-expanded=true]")).to_have_count(1)


def test_a_prompt_with_crlf_gets_the_number_of_its_request(new_server, visit):
    server, prompt = new_server(), "AB\r\nCD\r\nEF\nGH"
    prefill(server, prompt)
    prefill(server, "UV\r\nWX\r\nYZ")
    page = visit(server)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    page.evaluate("text => navigator.clipboard.writeText(text)", prompt)
    page.press("#prompt", "ControlOrMeta+v")
    expect(page.locator("#verdict")).to_contain_text("12 of 13 tokens")
    expect(page.locator("#line-ends")).to_have_value("as pasted")
    page.keyboard.type("I")
    expect(page.locator("#verdict")).to_contain_text("13 of 14 tokens")
    page.select_option("#line-ends", "LF")
    page.fill("#prompt", "UV\nWX\nYZ")
    expect(page.locator("#verdict")).to_contain_text("2 of 8 tokens")
    expect(page.locator("#note")).to_have_text("With CRLF line ends, 9 of 10 would be.")


def test_an_edit_keeps_the_line_ends_that_were_pasted(new_server, visit):
    server = new_server()
    prefill(server, "AB\nCD\nEF")
    page = visit(server)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    page.evaluate("text => navigator.clipboard.writeText(text)", "AB\r\nCD\r\nEF")
    page.press("#prompt", "ControlOrMeta+v")
    page.keyboard.type("G")

    expect(page.locator("#line-ends")).to_have_value("CRLF")
    expect(page.locator("#verdict")).to_contain_text("2 of 11 tokens")


def test_the_box_follows_the_cache_when_the_tree_is_cut(new_server, visit):
    server = new_server()
    numbers = [f"{number:03}" for number in range(250)]
    prefill(server, numbers)
    prefill(server, numbers)
    page = visit(server)
    page.fill("#prompt", "ZZZZ")
    expect(page.locator("#verdict")).to_contain_text("0 of 4 tokens")

    server.engine.context("ZZZZ")

    expect(page.locator("#verdict")).to_contain_text("3 of 4 tokens")
    expect(page.locator("#cut")).to_be_visible()
    assert "1 more branches" not in page.locator("#tree .more").all_text_contents()


def test_a_shared_row_keeps_its_hits_when_the_cache_is_full(new_server, new_engine, visit):
    server = new_server(new_engine(memory=8 * 32 * 512))

    prefill(server, [f"SHARED {chr(0x30 + number)}" for number in range(60)])

    expect(row(visit(server), "SHARED").locator(".hits")).to_have_text("59")


def test_only_the_reused_start_of_a_branch_is_green(new_server, visit):
    server = new_server()
    prefill(server, "ABCDEFGH")
    prefill(server, "AB")
    page = visit(server)

    expect(page.locator("#tree .text")).to_have_text(["AB", "CDEFGH"])
    expect(page.locator("#tree .reused .text")).to_have_text(["AB"])


def test_flags_spaces_and_chats_from_right_to_left_read_as_they_are(new_server, visit):
    server = new_server()
    for prompt in ("In 🇫🇷", "In 🇫🇮", "AB", "A X", "A Y", "שלום<|im_end|>\nעולם"):
        server.engine.context(prompt)
    page = visit(server)

    expect(row(page, "שלום").locator("button")).to_have_css("direction", "ltr")
    assert {"In ", "🇫🇷", "🇫🇮", "␣"} <= set(page.locator("#tree .text").all_text_contents())


def test_the_box_tells_of_a_hybrids_replay(new_server, new_engine, family_folder, visit):
    server, prompt = new_server(new_engine(family_folder("lfm2"))), "ABCDEFGHIJ" * 10
    prefill(server, prompt)
    page = visit(server)

    page.fill("#prompt", prompt[:50] + "Z")

    expect(page.locator("#verdict")).to_contain_text("0 of 51 tokens")
    expect(page.locator("#why")).to_contain_text("50 tokens of the match are computed again")
    expect(page.locator("#tree .text")).to_have_text(prompt)


def test_the_box_works_without_a_chat_template(new_server, new_engine, tiny_model, visit):
    server = new_server(new_engine(tiny_model(chat_template=None)))
    prefill(server, "ABCD")
    page = visit(server)

    page.fill("#prompt", "ABCX")

    expect(page.locator("#cached-text")).to_have_text("ABC")
    expect(page.locator("#kind")).to_have_value("text")


def test_the_page_says_when_the_server_is_suspended_or_gone_and_recovers(tiny_folder, visit):
    flags = ["-m", tiny_folder, "--threads", 1, "--api-key", "key"]
    with server_process(*flags) as (process, url):
        page = visit(url)
        expect(page.locator("#key")).to_be_visible()
        process.terminate()
        process.wait(60)
    page.fill("#key", "key")
    page.press("#key", "Enter")
    expect(page.locator("#gone")).to_be_visible()

    with server_process(*flags, "--port", url.rpartition(":")[2]) as (process, _):
        expect(page.locator("#status")).to_have_text("live")
        process.send_signal(signal.SIGSTOP)
        try:
            page.fill("#prompt", "ABC")
            expect(page.locator("#status")).to_have_text("no answer from the server")
            expect(page.locator("#verdict")).to_have_text("The server does not answer")
        finally:
            process.send_signal(signal.SIGCONT)
        expect(page.locator("#verdict")).to_contain_text("0 of 3 tokens")
        expect(page.locator("#gone")).to_be_hidden()


def check_that_a_tier_shows(new_server, new_engine, visit, name, **tier):
    with new_engine(**tier) as earlier:
        earlier.context("A" * 200)
    server = new_server(new_engine(**tier))
    page = visit(server)

    page.fill("#prompt", "A" * 200)

    expect(page.locator("#note")).to_have_text(f"199 of them are in {name}.")
    expect(page.locator("#empty")).to_contain_text(f"{name} may hold earlier prompts")
    prefill(server, "A" * 200)
    expect(page.locator("#note")).to_be_hidden()
    expect(page.locator("#tiers")).to_contain_text(f"tokens read from {name}")
    assert not page.locator("#tiers").inner_text().startswith("0")


def test_the_disk_tier_shows(new_server, new_engine, visit, tmp_path):
    check_that_a_tier_shows(new_server, new_engine, visit, "the disk tier", cache_dir=tmp_path)


@pytest.mark.store
@needs_valkey
def test_the_shared_store_shows(new_server, new_engine, visit):
    with ValkeyServer() as store:
        check_that_a_tier_shows(
            new_server, new_engine, visit, "the shared store", cache_url=store.url
        )


@pytest.mark.parametrize(
    ("length", "cause"), [(300, "memory"), (401, "context"), (90_000, "context")]
)
def test_the_box_says_what_would_be_refused(new_server, new_engine, visit, length, cause):
    page = visit(new_server(new_engine(memory=128 * 1024, context_size=400)))

    page.fill("#prompt", "ABC " * (length // 4) + "A")

    expect(page.locator("#verdict")).to_have_text("This prompt would be refused")
    expect(page.locator("#why")).to_contain_text(cause)


def test_advice_is_in_the_words_of_the_server(new_server, visit):
    server = new_server()
    prefill(server, STORY)
    server.engine.clear()
    page = visit(server)

    page.fill("#prompt", STORY)

    expect(page.locator("#why")).to_contain_text("start the server with more --memory")


def test_a_deep_and_long_tree_is_readable_on_a_phone_and_the_box_is_in_reach(new_server, visit):
    server = new_server()
    nested = ["ABCDEFGHIJKLMNO"[:depth] + " the long story of a tree" for depth in range(1, 16)]
    prefill(server, [*nested, *(f"{number:03}" for number in range(130))])
    page = visit(server)
    expect(row(page, "O the long")).to_be_visible()
    page.locator("#tree tr").last.scroll_into_view_if_needed()
    expect(page.locator("#prompt")).to_be_in_viewport()

    page.set_viewport_size({"width": 360, "height": 640})
    page.evaluate("scrollTo(0, 0)")

    expect(page.locator("#prompt")).to_be_in_viewport()
    assert page.locator("#tree tr").count() > 160
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    leaves = row(page, "the long story").locator("button").all()
    boxes = [leaf.bounding_box() for leaf in leaves]
    assert min(box["width"] for box in boxes) > 100
    assert len({round(box["x"]) for box in boxes}) == 14  # The two deepest are siblings.


@pytest.mark.parametrize("model", [{}, {"chat_template": None}], ids=["chat", "no template"])
def test_the_empty_page_has_a_request_that_works(new_server, new_engine, tiny_model, visit, model):
    server = new_server(new_engine(tiny_model(**model)))
    page = visit(server)
    expect(page.locator("#example")).to_contain_text("curl")

    _, url, _, body = shlex.split(page.locator("#example").inner_text())
    for _ in range(2):
        server.http.post(url, content=body).raise_for_status()

    expect(page.locator("#tree .reused").first).to_be_visible()
    assert page.locator("#kind option:disabled").count() == (2 if model else 0)


def test_the_page_shows_every_replica(new_engine, visit):
    engines = [new_engine(), new_engine()]
    for engine in engines:
        engine.context("ON BOTH")
    with fronting(engines) as (front, transport):
        prefill(front, STORY * 4)
        page = visit(front)
        page.fill("#prompt", STORY * 4)

        expect(page.locator("#verdict .tag")).to_have_text("hit")
        expect(row(page, "ON BOTH").locator(".tag")).to_have_text(["replica 0", "replica 1"])
        del transport.replicas["0"]
        expect(row(page, "ON BOTH").locator(".tag")).to_have_text(["replica 1"])
