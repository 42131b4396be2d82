import pytest
from support.browser import chromium
from support.console import PHONE, watched
from support.webhooks import receiver  # noqa: F401


@pytest.fixture(scope="package")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def tab(browser):
    with watched(browser) as page:
        yield page


@pytest.fixture
def phone(browser):
    with watched(browser, viewport=PHONE, is_mobile=True, has_touch=True) as page:
        yield page
