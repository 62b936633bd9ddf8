import yaml

from ulpfreeze import preflight


def tiny_llama(folder, dtype):
    import tokenizers
    import torch
    import transformers

    letters = {chr(code): code for code in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    ends = {"eos_token": "\0", "pad_token": "\0"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends).save_pretrained(folder)
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(getattr(torch, dtype)).save_pretrained(folder)
    return str(folder)


def written(folder, values, name="config.yaml"):
    (path := folder / name).write_text(yaml.safe_dump(values))
    return path


def merged(values, edit):
    nested = {k: merged(values.get(k, {}), v) for k, v in edit.items() if isinstance(v, dict)}
    return values | edit | nested


def printed_edit(prediction):
    lines = [line[4:] for line in str(prediction).splitlines() if line.startswith("    ")]
    return yaml.safe_load("\n".join(lines))


def assert_the_edit_fixes(folder, values, **options):
    """Returns the config with the printed edit applied."""
    before = preflight(written(folder, values), **options)
    assert before.setup.harm != "none"
    edited = merged(values, printed_edit(before))
    after = preflight(written(folder, edited), **options)
    assert {after.setup.harm, *(result.harm for result in after.values())} == {"none"}
    assert after.setup.bytes_per_parameter == before.setup.edit_bytes_per_parameter
    return edited
