"""The HTML page of `check` and `convert`."""

from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

from tests.precision.nets import normal, rms_net

NAME = '</title></svg><script>alert("x")</script>\x1b[2J'
SHOWN = NAME.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def model_and_data(tmp_path):
    model = rms_net(300)
    model.graph.node[2].name = NAME
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=normal(16, 48))
    return tmp_path / "m.onnx", tmp_path / "x.npz"


def test_a_page_shows_what_stayed_wide_and_names_stay_text(model_and_data, run, tmp_path):
    (model, data), path = model_and_data, tmp_path / "r.html"
    options = "--dtype", "float16", "--data", data, "--report", path
    result, page = run("convert", model, tmp_path / "half.onnx", *options), Page(path)
    budget = "a cosine of 0.9999 (0.99 in 1% of the rows), a channel error of 2%"
    assert (result.exit_code, budget in result.output) == (0, True)
    assert any(budget in text for text in page.texts)
    assert SHOWN in page.texts
    assert any("`square` reaches" in text for text in page.texts)
    assert any("KiB (5" in text for text in page.texts)
    assert [tag for tag, _ in page.tags].count("svg") == 2
    assert not any(tag == "script" or {"src", "href"} & own.keys() for tag, own in page.tags)
    # An earlier page gives way, and the mark that overflows rises above the limit.
    assert run("check", model, *options).exit_code == 1
    lines = [own for tag, own in Page(path).tags if tag == "line"]
    over, limit = (next(x for x in lines if x["class"] == kind) for kind in ("mark over", "limit"))
    assert float(over["y1"]) < float(limit["y1"])


def test_a_page_replaces_no_other_file(model_and_data, run, write):
    path = write("mine.html", "<p>mine</p>")
    assert run("check", model_and_data[0], "--report", path).exit_code == 2
    assert path.read_text() == "<p>mine</p>"
