"""The manual's Python examples and the tutorial's commands run, and its links and anchors exist."""

import re
import shlex
import sys
from collections import Counter
from pathlib import Path

import pytest
import typer

from ulpfreeze.cli import main
from ulpfreeze.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def code_blocks(text):
    """Return the language and the code of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != TUTORIAL and "```python" in p.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, code in code_blocks(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
    assert len(namespace) > 2


def save_tiny_gpt2(folder):
    """Save a tiny stand-in for distilgpt2, whose weights have about the same magnitude."""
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


def run_command(command, monkeypatch, capsys):
    """Run an ulpfreeze command that must succeed, and return what it printed."""
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", shlex.split(command))
    with pytest.raises(SystemExit) as stopped:
        main()
    assert not stopped.value.code, capsys.readouterr().err
    return "".join(capsys.readouterr()[: 2 if " run " in command else 1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tiny_gpt2(tmp_path / "tiny")
    text = TUTORIAL.read_text(encoding="utf-8").replace("distilbert/distilgpt2", "./tiny")
    namespace, printed = {"__name__": "example"}, []
    for language, code in code_blocks(text):
        if language == "python":
            exec(compile(code, str(TUTORIAL), "exec"), namespace)
        elif language in ("py", "yaml"):
            Path("train.py" if language == "py" else "sft.yaml").write_text(code)
        elif language == "sh":
            for command in code.replace("python", shlex.quote(sys.executable)).splitlines():
                printed.append(run_command(command, monkeypatch, capsys))
    watched, preflight, _, checkpoints, bf16_audit, fixed_audit, _ = printed
    assert re.search("after 5 steps: bf16: [^;]*; severe harm", " ".join(watched.split()))
    assert re.match("bf16: [^;]*; severe harm .* freezes at step 1 ", " ".join(preflight.split()))
    assert "Evidence: computed from each checkpoint's last update" in checkpoints
    fix = next(line for line in checkpoints.splitlines() if "ulpfreeze.fix(" in line)
    assert fix.strip() in text
    assert "Updates rounded away" in bf16_audit
    assert re.match("bf16 with stochastic rounding: .* none of", fixed_audit)
    assert (tmp_path / "shipped" / "model.safetensors").exists()


def test_every_flag_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    commands = typer.main.get_command(app).commands.values()
    flags = {o for c in commands for p in c.params for o in p.opts if o.startswith("--")}
    assert {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", reference)} == set()


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def broken_links(page):
    """Return the page's local links whose file or anchor does not exist."""
    prose = re.sub(r"`[^`]*`|\$\$.*?\$\$|\$[^$]*\$", "", without_code_blocks(page), flags=re.S)
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "papers" / "README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_and_anchors_exist(page):
    assert broken_links(page) == []


def test_the_link_check_finds_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text(
        "# GAF's `rule`\n\n## Notes\n\n## Notes\n\n```sh\n# code\n```\n"
    )
    valid = ["#here", "other.md", "other.md#gafs-rule", "other.md#notes", "other.md#notes-1"]
    broken = ["#notes", "missing.md", "other.md#code", "other.md#notes-2"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n\n" + " ".join(f"[text]({link})" for link in valid + broken))
    assert broken_links(page) == broken
