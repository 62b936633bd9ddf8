"""`trial(trainer)`, and the command."""

import json
import shutil
import sys
from pydoc_data.topics import topics

import pytest
import torch

import ulpfreeze
from tests.trials.helpers import LOSS, network, stream
from ulpfreeze import InputError, Schedule, Trial, trial
from ulpfreeze.cli import main

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, labels):
        return {"loss": LOSS(self.layers(x), labels)}


def examples(seed, size):
    return [{"x": x, "labels": y} for x, y in zip(*next(stream(seed, size)), strict=True)]


def trainer(folder, wrap=None, held_out=True, **options):
    options = {"max_steps": 360, "learning_rate": 2e-4, "warmup_steps": 10} | options
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
        per_device_eval_batch_size=64,
        **options,
    )
    model, optimizer = Model(), None
    if wrap:
        optimizer = wrap(torch.optim.AdamW(model.parameters(), 2e-4, weight_decay=0))
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=examples(0, 2000),
        eval_dataset=examples(1, 256) if held_out else None,
        optimizers=(optimizer, None),
    )


def final_loss(hf_trainer):
    hf_trainer.train()
    return hf_trainer.evaluate()["eval_loss"]


def test_a_trainers_gap_is_forecast_and_its_training_is_untouched(tmp_path):
    tried = trainer(tmp_path, gradient_accumulation_steps=2)
    cost = trial(tried)
    assert tried.optimizer is tried.lr_scheduler is None
    fp32 = final_loss(tried)
    assert fp32 == final_loss(trainer(tmp_path, gradient_accumulation_steps=2))
    low_precision = trainer(tmp_path, ulpfreeze.optim.LowPrecision, gradient_accumulation_steps=2)
    assert cost["bf16"].loss_gap == pytest.approx(final_loss(low_precision) - fp32, rel=0.25)


def test_a_trainers_length_and_own_optimizer_are_used(tmp_path):
    custom = trainer(
        tmp_path, lambda optimizer: optimizer, max_steps=-1, num_train_epochs=1.5, bf16=True
    )
    assert trial(custom).steps == 375
    assert not custom.optimizer.state and "initial_lr" not in custom.optimizer.param_groups[0]


@pytest.mark.parametrize("optim", ["adamw_torch", "adagrad"])
def test_the_printed_fix_runs_in_that_trainer(optim, tmp_path):
    tried = trainer(tmp_path, max_steps=30, optim=optim)
    trial(tried).save(tmp_path / "trial.json")
    lines = str(Trial.load(tmp_path / "trial.json")).splitlines()
    code = "\n".join(line[4:] for line in lines if line.startswith("    "))
    exec(code, {"trainer": tried, "ulpfreeze": ulpfreeze})
    with pytest.warns(UserWarning, match="already rounds stochastically"):
        ulpfreeze.fix(tried.optimizer, "kahan")
    assert trial(tried).steps == 30
    assert tried.evaluate()["eval_loss"] > final_loss(tried)


def test_a_trainer_that_was_given_its_scheduler_gets_a_fix_that_can_precede_it(tmp_path):
    custom = trainer(tmp_path, lambda optimizer: optimizer, max_steps=30)
    custom.lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(custom.optimizer, 30)
    assert "    ulpfreeze.fix(optimizer)" in str(trial(custom))


def test_a_missing_eval_dataset_or_unknown_schedule_is_named(tmp_path):
    with pytest.raises(InputError, match="eval_dataset"):
        trial(trainer(tmp_path, held_out=False))
    plateau = trainer(tmp_path, lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="steps")
    with pytest.raises(InputError, match="pass schedule="):
        trial(plateau)
    assert trial(plateau, schedule=Schedule(1e-3, 30)).steps == 30


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    from tokenizers import Tokenizer, models

    folder = tmp_path_factory.mktemp("model")
    letters = Tokenizer(models.BPE({chr(i): i for i in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(vocab_size=128, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def command(language_model, tmp_path, monkeypatch, capsys):
    def run(content, *flags, model=language_model, name="text"):
        (tmp_path / name).write_bytes(content)
        arguments = ["trial", model, "--text", tmp_path / name, "--lr", 5e-5, "--steps", 120]
        monkeypatch.setattr(sys, "argv", ["ulpfreeze", *map(str, [*arguments, *flags])])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run


TEXT = topics["specialnames"][:20_000]


def test_the_command_forecasts_and_exits_by_fail_on(command, tmp_path):
    code, out, _ = command(TEXT.encode(), "--fail-on", "severe", "--plot", tmp_path / "p.png")
    assert (code, out.split(";")[0]) == (1, "bf16: severe harm")
    assert (tmp_path / "p.png").exists()
    code, out, _ = command(TEXT.encode(), "-f", "m20", "--fail-on", "minor", "--json")
    assert (code, json.loads(out)["formats"]["m20"]["harm"]) == (0, "none")
    as_windows_saves_it = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    assert command(as_windows_saves_it, "-f", "m20", "--json")[1] == out


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b" \n", [], "is empty"),
        (TEXT.encode(), ["--micro-batches", 10**20], "micro_batches must be at most"),
        (b"too short", [], "has 9 tokens"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (b"a\0b\0" * 999, [], "not UTF-8"),
        (TEXT.encode(), ["--context", 99], "at most 16 tokens"),
        (TEXT.encode(), ["--fail-on", "none"], "choose from"),
    ],
    ids=range(7),
)
def test_the_command_names_bad_input(command, content, flags, cause):
    code, out, error = command(content, *flags)
    assert (code, out) == (2, "")
    assert cause in error


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture(scope="module")
def chat_model(language_model, tmp_path_factory):
    folder = shutil.copytree(language_model, tmp_path_factory.mktemp("chat") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="~")
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
        "{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}|"
    )
    tokenizer.save_pretrained(folder)
    return folder


def chat_row(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def test_json_lines_train_as_their_text_and_their_formatted_messages_do(command, chat_model):
    rows, plain = [], ""
    for line in TEXT[:4000].splitlines():
        rows += [{"id": 7, "text": line}, {"text": None} | chat_row(line)]
        plain += f"{line}~<user>{line}|"
    flags = ["--json", "--trial-steps", 8]
    code, out, _ = command(json_lines(*rows) + b"\n", *flags, model=chat_model, name="chat.jsonl")
    assert (code, out) == (0, command(plain.encode(), *flags, model=chat_model)[1])


BAD_ROWS = {
    "line 2 is not JSON": b'{"text": "cut',
    "line 2 is not a JSON object": b'[{"text": "a"}]',
    "(it has 'question', 'answer')": json_lines({"question": "a", "answer": "b"}),
    '"text" that is not a string': json_lines({"text": ["a"]}),
    'each with a "role"': json_lines({"messages": [{"from": "human", "value": "a"}]}),
    "that are strings": json_lines(chat_row([{"type": "image"}])),
    "line 2 (no system)": json_lines(chat_row("a", "system")),
    "invalid Unicode": json_lines({"text": "\ud83d"}),
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_is_named(command, chat_model, cause):
    content = json_lines(chat_row("fine")) + BAD_ROWS[cause]
    code, out, error = command(content, model=chat_model, name="chat.jsonl")
    assert (code, out) == (2, "")
    assert cause in " ".join(error.split())


def test_messages_need_a_chat_template(command):
    code, _, error = command(json_lines(chat_row("a")), name="chat.jsonl")
    assert code == 2 and "no chat template" in " ".join(error.split())


def test_a_folder_with_no_model_is_named(command, tmp_path):
    code, _, error = command(TEXT.encode(), model=tmp_path)
    assert code == 2 and "cannot load" in error
