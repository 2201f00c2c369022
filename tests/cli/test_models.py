"""Which model a command loads, and what its outputs tell of the user's machine."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig

import steerx
from steerx.cli.sampling import optimize
from steerx.hf.models import load_model, usual_dtype
from tests.cli.helpers import NEGATIVES, POSITIVES
from tests.helpers.models import VOCAB, tiny_model, tiny_tokenizer

GREEDY = "--temperature 0 --tokens 4 --json Hi"


def save_control(model_folder, path):
    model, tokenizer = load_model(str(Path(model_folder).resolve()), torch.device("cpu"))
    steerx.SASA(model, steerx.Probe.fit(model, tokenizer, POSITIVES, NEGATIVES), beta=30).save(path)


def test_the_model_defaults_to_the_controls_also_after_both_moved(cli, tmp_path, capsys):
    shutil.copytree("base", "project/model")
    save_control("project/model", "project/control/")
    assert tmp_path.name.encode() not in Path("project/control/control.safetensors").read_bytes()
    shutil.move("project", "moved")
    expected = cli(f"generate --model base --control moved/control {GREEDY}")
    assert cli(f"generate --control moved/control {GREEDY}") == expected
    cli(f"sweep --control {tmp_path}/moved/control --prompts prompts.txt --tokens 2 --out r.html")
    page = Path("r.html").read_text(encoding="utf-8")
    assert "control on model" in page and tmp_path.name not in page
    shutil.rmtree("moved/model")
    for control, cause in ("moved/control", "no longer in"), ("classifier", "no control records one"):
        with pytest.raises(SystemExit):
            cli(f"generate --control {control} Hi")
        assert cause in capsys.readouterr().err


def test_a_control_outside_the_home_folder_does_not_name_the_user(cli, tmp_path, monkeypatch):
    shutil.copytree("base", "alice/model")
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    save_control("alice/model", "shared")
    assert b"alice" not in Path("shared").read_bytes()
    assert cli("inspect shared --json")["model"]["name"] == str((tmp_path / "alice/model").resolve())


def test_escapes_in_prompts_and_names_do_not_reach_the_terminal(cli):
    Path("odd.txt").write_text("a \x1b[2J b\n")
    assert "> a \\x1b[2J b" in cli("generate --model base --tokens 1 odd.txt")
    Path("odd.csv").write_text("text,label\na,\x1b[2J\n")
    assert "\x1b" not in cli("fit --model base --data odd.csv --positive x --out new", fails=True)


def test_a_vision_language_model(cli):
    vision = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 4,
    }
    text = tiny_model("llama").config
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=VOCAB - 1)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    for part in model, tiny_tokenizer():
        part.save_pretrained("llava")
    save_control("llava", "seeing")
    ids = torch.tensor([tiny_tokenizer().encode("Hi")])
    output = model.generate(ids, logits_processor=[steerx.load("seeing", model)], max_new_tokens=4)
    expected = tiny_tokenizer().decode(output[0, 2:], skip_special_tokens=True)
    assert cli(f"generate --control seeing --no-chat {GREEDY}")["text"] == expected


def test_a_model_of_another_kind_or_without_its_large_files(cli):
    Path("base/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "model.safetensors is a Git LFS pointer" in cli("generate --model base Hi", fails=True)
    Path("base/config.json").write_text(json.dumps({"model_type": "vit"}))
    Path("base/model.safetensors").unlink()
    assert cli("generate --model base Hi", fails=True).endswith("none of the type 'vit'\n")


@pytest.mark.parametrize("beside", [False, True], ids=["apart", "beside its model"])
def test_an_adapter_is_a_scorer_only_with_a_trained_head(cli, beside):
    peft = pytest.importorskip("peft")
    autos = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_CLS": "AutoModelForSequenceClassification"}
    for task, auto in autos.items():
        if beside:
            shutil.copytree("chat", task)
        lora = peft.LoraConfig(task_type=task, target_modules=["q_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(getattr(transformers, auto).from_pretrained("chat"), lora).eval()
        tuned.save_pretrained(task)
    with pytest.raises(ValueError, match=r"not a trained sequence classifier.*score\.weight"):
        steerx.Scorer("CAUSAL_LM", 1)
    save_control("CAUSAL_LM", "tuned")
    assert Path(cli("inspect tuned --json")["model"]["name"]).name == "CAUSAL_LM"
    auto = transformers.AutoModelForSequenceClassification
    if auto.from_pretrained("SEQ_CLS", output_loading_info=True)[1]["missing_keys"]:
        pytest.skip("this transformers does not load an adapter's head")
    expected = tuned(torch.tensor([tiny_tokenizer().encode("Fine")])).logits.softmax(-1)[:, 1]
    torch.testing.assert_close(steerx.Scorer("SEQ_CLS", 1)(["Fine"]), expected)


def test_a_system_prompt_and_template_options_reach_the_model_and_the_journal(cli, capsys):
    template = "{% for m in messages %}{{ m.role[0] + m.content }}{% endfor %}{{ '?' if thinks else '!' }}"
    Path("chat/chat_template.jinja").write_text(template)
    for options, prompt in [
        ("--system Yo --template-option thinks=true", "sYouHi?"),
        ("--template-option thinks=False", "uHi!"),
    ]:
        expected = cli(f"generate --model base --temperature 0 --tokens 4 --json {prompt}")["text"]
        assert cli(f"generate --model chat {options} {GREEDY}")["text"] == expected
    run = "generate --model chat --prompts prompts.txt --tokens 2 --out texts.jsonl"
    cli(run)
    for options in "--system Yo", "--template-option thinks=true":
        assert "--force" in cli(f"{run} {options}", fails=True)
    sweep = "sweep --model chat --control vector --prompts prompts.txt --tokens 2 --strengths 1 --json"
    assert "'tokenize' is not one" in cli(f"{sweep} --system Yo --template-option tokenize=1", fails=True)
    with pytest.raises(SystemExit):
        cli(f"{run} --template-option thinks")
    assert "NAME=VALUE" in capsys.readouterr().err


def test_a_control_for_an_adapted_model_does_not_default_to_its_base(cli, capsys):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("chat"), lora)
    steerx.SteeringVector.fit(tuned, tiny_tokenizer(), POSITIVES, NEGATIVES).save("for-tuned")
    with pytest.raises(SystemExit):
        cli("generate --control for-tuned Hi")
    assert "--model is needed" in capsys.readouterr().err
    tuned.save_pretrained("tuned")
    assert cli(f"generate --model tuned --control for-tuned {GREEDY}")["tokens"] == 4


@pytest.mark.parametrize(
    ("capability", "kind", "own", "expected"),
    [
        ((7, 5), "llama", "bfloat16", "float16"),
        ((7, 5), "gemma3_text", "bfloat16", "float32"),
        ((7, 5), "gpt2", "float32", "auto"),
        ((8, 0), "llama", "bfloat16", "auto"),
    ],
)
def test_a_gpu_without_bfloat16_is_not_given_it(monkeypatch, capability, kind, own, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert usual_dtype(torch.device("cuda"), AutoConfig.for_model(kind, dtype=own)) == expected


def test_the_cuda_graph_has_to_be_asked_for():
    def chosen(device, given):
        return optimize(Namespace(optimize=given, tokens=64), Namespace(device=torch.device(device)), 1)

    assert chosen("cpu", None) and chosen("cuda", True) and not chosen("cuda", None)
