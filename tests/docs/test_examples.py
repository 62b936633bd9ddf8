"""Every ```python block of the docs runs, and so does every ulpfreeze command in the tutorial."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

from ulpfreeze.cli import main
from ulpfreeze.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != TUTORIAL and "```python" in p.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in blocks(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
    assert len(names) > 2


def tiny_gpt2(folder):
    """Stands in for distilgpt2, with weights of its size."""
    import tokenizers
    import torch
    import transformers

    letters = {chr(code): code for code in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 24, "n_layer": 2}
    config = transformers.GPT2Config(initializer_range=0.1, bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_gpt2(tmp_path / "tiny")
    text = TUTORIAL.read_text(encoding="utf-8").replace("distilbert/distilgpt2", "./tiny")
    names, printed = {"__name__": "example"}, []
    for language, code in blocks(text):
        if language == "python":
            exec(compile(code, str(TUTORIAL), "exec"), names)
        if language == "yaml":
            Path("sft.yaml").write_text(code)
        for command in code.splitlines() if language == "sh" else ():
            capsys.readouterr()
            monkeypatch.setattr(sys, "argv", shlex.split(command))
            with pytest.raises(SystemExit) as stopped:
                main()
            assert not stopped.value.code, capsys.readouterr().err
            printed.append(capsys.readouterr().out)
    preflight, _, checkpoints, plain, fixed, _ = printed
    assert re.match("bf16: severe harm .* freezes at step 1 ", preflight)
    assert "Evidence: optimizer-state" in checkpoints
    fix = next(line for line in checkpoints.splitlines() if "trainer.optimizer =" in line)
    assert fix.strip() in text
    assert "Updates rounded away" in plain
    assert re.match("bf16 with stochastic rounding: .* none of", fixed)
    assert (tmp_path / "shipped" / "model.safetensors").exists()


def test_every_flag_is_in_the_reference():
    reference = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    commands = typer.main.get_command(app).commands.values()
    flags = {o for c in commands for p in c.params for o in p.opts if o.startswith("--")}
    assert {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", reference)} == set()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "papers" / "README.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`|\$[^$]*\$", "", page.read_text(encoding="utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
