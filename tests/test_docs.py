import re

import pytest

from dist_ssl.cli import app
from dist_ssl.config.schema import SECTIONS
from tests import config_reference
from tests.rigs.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_config_reference_is_in_step_with_the_code():
    assert config_reference.PAGE.read_text() == config_reference.page(), (
        "python -m tests.config_reference"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links_and_settings_exist(page):
    text, reference = page.read_text(), config_reference.PAGE.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for key in re.findall(rf"[ `]((?:{'|'.join(SECTIONS)})\.[a-z_0-9]+)[=`]", text):
        assert f"| `{key}` |" in reference or key.endswith(
            (".json", ".py", ".safetensors", ".onnx")
        ), key


def test_every_command_and_page_is_in_the_readme():
    readme = PAGES[0].read_text()
    assert all(f"`{it.name or it.callback.__name__}" in readme for it in app.registered_commands)
    assert all(str(page.relative_to(ROOT)) in readme for page in PAGES[1:])
