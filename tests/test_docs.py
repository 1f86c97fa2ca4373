import re

import pytest

from dist_ssl.cli import app
from dist_ssl.config.schema import SECTIONS
from tests import config_reference
from tests.rigs.jobs import ROOT

README = ROOT / "README.md"
DOCS = sorted(ROOT.glob("docs/**/*.md"))
COMMANDS = [command.name or command.callback.__name__ for command in app.registered_commands]


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_config_reference_is_in_step_with_the_code():
    assert config_reference.PAGE.read_text() == config_reference.page(), (
        "python -m tests.config_reference"
    )


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *DOCS], ids=lambda page: page.name)
def test_links_and_settings_exist(page):
    text, reference = page.read_text(), config_reference.PAGE.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for key in re.findall(rf"[ `]((?:{'|'.join(SECTIONS)})\.[a-z_0-9]+)[=`]", text):
        assert f"| `{key}` |" in reference or key.endswith(
            (".json", ".py", ".safetensors", ".onnx")
        ), key


def test_every_command_and_page_is_in_the_readme():
    readme = README.read_text()
    assert [command for command in COMMANDS if f"`{command}`" not in readme] == []
    assert [page for page in DOCS if str(page.relative_to(ROOT)) not in readme] == []


def test_the_image_takes_every_command_as_ours():
    cases = re.findall(r"^  (\w.*?)\)", (ROOT / "docker/entrypoint.sh").read_text(), re.MULTILINE)
    assert set(COMMANDS) <= set(" | ".join(cases).split(" | "))
