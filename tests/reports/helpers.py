from html.parser import HTMLParser

from steerx.evaluation import Sample, Sweep, SweepRow

MARKUP = """</title></style><script>x</script><img src=x onerror="x">'&amp; {{ 7*7 }} $\\oops{$"""


def row(strength, score, perplexity, prompt="The film was", text=" fine"):
    interval = None if score is None else (score - 0.125, score + 0.25)
    samples = (Sample(prompt, text, score),)
    return SweepRow(
        strength, score, interval, perplexity, (perplexity - 1, perplexity + 2), 0.3, 0.0, 90.0, samples
    )


def made_sweep(**sample):
    rows = row(10.0, 0.75, 30.0, **sample), row(0.0, 0.25, 20.0, **sample), row(5.0, 0.5, 22.0, **sample)
    return Sweep(rows, row(None, 0.625, 41.0, **sample))


class Page(HTMLParser):
    """What a browser would make of some HTML: its elements, each with its attributes and its text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attrs):
        self.elements.append({**dict(attrs), "tag": tag, "text": ""})
        if tag not in ("meta", "img"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def find(self, name):
        return [each for each in self.elements if name in (each["tag"], each.get("class"))]

    def texts(self, name):
        return [each["text"] for each in self.find(name)]
