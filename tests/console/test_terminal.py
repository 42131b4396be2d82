"""The terminal, in one tab and in many."""

import pytest
from playwright.sync_api import expect
from support.console import button, go, sign_in, visit
from support.waiting import until


def screen(tab):
    return tab.locator(".xterm-rows")


def enter(tab, line, expected):
    """Type without a click, so the terminal must have the focus already."""
    tab.keyboard.insert_text(line)
    tab.keyboard.press("Enter")
    expect(screen(tab)).to_contain_text(expected)


def test_it_keeps_its_shell_and_the_keyboard_through_a_sleep_and_a_reload(home, sandbox, tab):
    sandbox.sleep()
    sign_in(home, tab, sandbox.id)
    go(tab, "Terminal")
    for line, expected in (
        (r"x=$((6 * 7)); printf '\033[38;2;1;2;3mset %s\033[0m\n' $x", "set 42"),
        ("echo still $x", "still 42"),
    ):
        sandbox.sleep(tier="disk")
        expect(tab.get_by_text("This sandbox is sleeping")).to_be_visible()
        button(tab, "Wake").last.click()
        expect(tab.locator(".xterm textarea")).to_be_focused()
        enter(tab, line, expected)
    tab.reload()
    expect(screen(tab)).to_contain_text("set 42")
    enter(tab, "exit", "exit")
    button(tab, "Open a shell").click()
    enter(tab, "echo new [$x]", "new []")
    go(tab, "Processes")
    expect(tab.get_by_label("Output").first).to_contain_text("new []")


@pytest.mark.long
def test_it_catches_up_with_a_flood_of_output(home, sandbox, tab):
    sign_in(home, tab, sandbox.id)
    go(tab, "Terminal")
    expect(screen(tab)).to_contain_text("$")
    enter(tab, "yes 0123456789abcdef0123456789 | head -c 12M; echo; echo end $((6 * 7))", "end 42")


@pytest.mark.parametrize("count", [7, pytest.param(20, marks=pytest.mark.long)])
def test_more_tabs_than_a_browser_has_connections(home, sandbox, tab, count):
    sign_in(home, tab)
    visit(tab, f"sandboxes/{sandbox.id}/terminal")
    expect(screen(tab)).to_contain_text("$")
    tabs = [tab, *(tab.context.new_page() for _ in range(count - 1))]
    for each in tabs[1:]:
        each.goto(tab.url)
    expect(screen(tabs[-1])).to_contain_text("$")
    enter(tabs[-1], "echo $((6 * 7))!", "42!")
    for each in tabs:
        expect(screen(each)).to_contain_text("42!")
    button(tabs[-1], "Pause").click()
    until(lambda: sandbox.info().state == "paused")
    expect(tab.get_by_text("This sandbox is paused")).to_be_visible()
