"""The manual's examples run, print what it shows, and its links lead somewhere.

A page's Python blocks run top to bottom in one namespace, which starts as `prelude`. A block that cannot run
here follows a line ``<!-- not run: the reason -->``, and is only compiled. Tiny random models stand in where
a real one would take minutes.
"""

import ast
import copy
import csv
import json
import re
import shlex
from importlib import resources
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import steerx
from steerx.cli import main, parser
from tests.helpers.models import WIDTH, tiny_model, tiny_tokenizer
from tests.helpers.templates import templated

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# These need a chat model, or train or write a whole one.
ON_TINY = [ROOT / f"docs/guides/{name}.md" for name in ("conversations", "export", "fast-guidance")]
GPT2 = "openai-community/gpt2"


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    """Each Python block's code, whether it runs, and the text block right after it, which is its output."""
    tokens = parse(page)
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        if token.type == "fence" and token.info == "python":
            # The blank lines make a traceback give the page's own line.
            code = compile("\n" * (token.map[0] + 1) + token.content, str(page), "exec")
            skipped = before and re.fullmatch(r"<!-- not run: \S.* -->", before.content.strip())
            yield code, not skipped, after.content if after and after.info == "text" else None


def commands(page):
    """The arguments of each steerx command in the page's shell blocks."""
    script = "".join(token.content for token in parse(page) if token.info == "sh").replace("\\\n", "")
    lines = re.findall(r"^steerx (.*?)&?$", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def parts(output):
    """Its decimals as numbers, since their last digit may differ between processors, and the text between."""
    return [float(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+\.\d+)", output))]


def check_examples(page, namespace, capsys):
    torch.manual_seed(0)
    for code, runs, shown in examples(page):
        if runs:
            exec(code, namespace)
            printed = capsys.readouterr().out
            assert shown is None or parts(printed) == pytest.approx(parts(shown), abs=0.002), printed


def over(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.fixture(scope="module")
def gpt2():
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>")
    model.generation_config.update(max_new_tokens=4, pad_token_id=tokenizer.pad_token_id)
    return model, tokenizer


@pytest.fixture(scope="module")
def texts():
    demo = json.loads(resources.files("steerx.demo").joinpath("examples.json").read_bytes())
    return demo["cheerful"][:8], demo["gloomy"][:8]


@pytest.fixture(scope="module")
def sae_folder(gpt2, texts, tmp_path_factory):
    """A stand-in for a trained SAE: a few latents that fire on the positives, and each promote one word."""
    model, tokenizer = gpt2
    words = tokenizer(" joy thanks pizza", return_tensors="pt").input_ids[0]
    W_enc, W_dec = torch.zeros(768, 4096), torch.zeros(4096, 768)
    W_enc[:, 2329:2332] = steerx.SteeringVector.fit(model, tokenizer, *texts, layers=8).directions[8][:, None]
    embeddings = model.get_input_embeddings().weight.detach()
    W_dec[2329:2332] = torch.nn.functional.normalize(embeddings[words] - embeddings.mean(dim=0))
    folder = tmp_path_factory.mktemp("sae")
    weights = {"W_enc": W_enc, "W_dec": W_dec, "b_enc": torch.zeros(4096), "b_dec": torch.zeros(768)}
    save_file(weights, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"hook_name": "blocks.8.hook_resid_post"}))
    return str(folder)


@pytest.fixture
def prelude(gpt2, texts, sae_folder):
    """The names that a page may take for granted."""
    model, tokenizer = gpt2
    prompts = ["The hotel room was", "When I woke up, the weather was"]
    return {
        "steerx": steerx,
        "torch": torch,
        "model": model,
        "tokenizer": copy.deepcopy(tokenizer),
        "positives": list(texts[0]),
        "negatives": list(texts[1]),
        "prompts": prompts,
        "inputs": tokenizer(prompts[0], return_tensors="pt"),
        "sae_folder": sae_folder,
    }


@pytest.mark.hub
@over([page for page in PAGES if any(examples(page)) and page not in (TUTORIAL, *ON_TINY)])
def test_examples_run_and_print_what_is_shown(page, prelude, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {} if page.name == "README.md" else prelude  # a new user pastes that one as it is
    check_examples(page, namespace, capsys)


@pytest.mark.hub
def test_the_command_line_pages_commands_run(texts, tmp_path, monkeypatch):
    """A folder named gpt2 holds a tiny model, since the page's lengths would take minutes on the real one."""
    monkeypatch.chdir(tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained("gpt2")
    tiny_model("gpt2").save_pretrained("gpt2")
    rows = [(text, label) for label, some in zip(["happy", "sad"], texts, strict=True) for text in some]
    with open("reviews.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    Path("prompts.txt").write_text("The film was\nThe food was\n")
    Path("formal").mkdir()
    steerx.SteeringVector({0: torch.ones(WIDTH)}).save(Path("formal", steerx.controls.CONTROL_FILE))

    found = commands(ROOT / "docs/reference/cli.md")
    assert found
    for command in found:
        assert main(command) == 0, command


@pytest.mark.filterwarnings("ignore::steerx.IgnoredInstructionWarning")
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in tiny_model("llama"), tiny_tokenizer():
        part.save_pretrained("ibm-granite/granite-4.0-350m")
    for command in commands(TUTORIAL):
        if command[0] not in ("chat", "serve"):  # these wait for input
            assert main(command) == 0, command
    namespace = {}
    for code, runs, _ in examples(TUTORIAL):  # the outputs that it shows are the real model's
        if runs:
            exec(code, namespace)
    assert isinstance(namespace["french"], steerx.SteeringVector)


@over(ON_TINY)
def test_examples_run_on_a_tiny_reasoning_model(page, texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = tiny_model("llama", max_position_embeddings=1024), templated("opens")
    model.generation_config.max_new_tokens = 4
    namespace = {
        "steerx": steerx,
        "model": model,
        "tokenizer": tokenizer,
        "positives": texts[0],
        "negatives": texts[1],
        "prompts": ["Why?"],
        "inputs": tokenizer("The hotel room was", return_tensors="pt"),
    }
    check_examples(page, namespace, capsys)


def test_every_command_that_is_shown_parses():
    for command in (command for page in PAGES for command in commands(page)):
        assert parser.parse(command).command == command[0]


def test_the_reference_has_every_public_name():
    stub = ast.parse((ROOT / "steerx/__init__.pyi").read_text(encoding="utf-8"))
    public = {node.names[0].name for node in stub.body if isinstance(node, ast.ImportFrom) and node.module}
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: steerx\.(\w+)$", text, re.MULTILINE))
    assert public - listed - set(steerx.saelogits.__all__) == set()


def test_all_examples_compile_and_nearly_all_run():
    skipped = [code.co_filename for page in PAGES for code, runs, _ in examples(page) if not runs]
    assert len(skipped) <= 6, skipped


def test_the_readme_shows_its_examples_output():
    _, runs, shown = next(examples(ROOT / "README.md"))
    assert runs and shown


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    headings = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open")
    titles = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@over(PAGES)
def test_relative_links_resolve(page):
    inline = (part for token in parse(page) for part in token.children or ())
    links = [urlsplit(link) for part in inline if (link := part.attrGet("href") or part.attrGet("src"))]
    for link in (link for link in links if not link.scheme):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()
