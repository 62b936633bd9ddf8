# Each trainer has its command, a base config, and cases that replace top-level keys of the base.
# A case starts in a folder of its own, beside the models `bf16` and `fp32`, and `data.json`.
# `prepare` is Python code for the trainer's interpreter, and runs once in the folder above.
deepspeed:
  package: deepspeed
  command: deepspeed --master_addr 127.0.0.1 --num_accelerators 1 {here}/deepspeed_loop.py config.json 60
  base:
    train_micro_batch_size_per_gpu: 2
    bf16: {enabled: true}
    optimizer: {type: AdamW, params: {lr: 2.0e-5, torch_adam: true}}
  cases:
    zero0: {}
    zero1: {zero_optimization: {stage: 1}}
    zero2: {zero_optimization: {stage: 2}}
    zero3: {zero_optimization: {stage: 3}}
    zero1-fp32-accumulation: {zero_optimization: {stage: 1}, data_types: {grad_accum_dtype: fp32}}
    zero2-bf16-master:
      zero_optimization: {stage: 2}
      bf16: {enabled: true, bf16_master_weights_and_grads: true, bf16_optimizer_states: true}

torchtune:
  package: torchtune
  has_reader: true
  command: tune run full_finetune_single_device --config config.yaml
  prepare: |
    import sentencepiece
    sentencepiece.SentencePieceTrainer.train(input="data.json", model_prefix="pieces", model_type="char")
  base:
    output_dir: out
    model: &model
      {_component_: torchtune.models.llama2.llama2, vocab_size: 128, num_layers: 1, num_heads: 2,
       num_kv_heads: 2, embed_dim: 64, intermediate_dim: 128, max_seq_len: 512}
    tokenizer: {_component_: torchtune.models.llama2.llama2_tokenizer, path: ../pieces.model}
    checkpointer:
      {_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: ../bf16,
       checkpoint_files: [model.safetensors], output_dir: out, model_type: LLAMA2}
    dataset:
      {_component_: torchtune.datasets.instruct_dataset, source: json, data_files: ../data.json,
       split: train}
    optimizer: {_component_: torch.optim.AdamW, lr: 2.0e-5}
    loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
    metric_logger: {_component_: torchtune.training.metric_logging.DiskLogger, log_dir: out}
    resume_from_checkpoint: false
    seed: 0
    shuffle: true
    batch_size: 2
    epochs: 1
    max_steps_per_epoch: 60
    gradient_accumulation_steps: 1
    optimizer_in_bwd: false
    compile: false
    enable_activation_checkpointing: false
    device: cpu
    dtype: bf16
  cases:
    bf16: {}
    fp32: {dtype: fp32}
    step-in-backward: {optimizer_in_bwd: true}
    kahan: {optimizer: {_component_: optimi.AdamW, lr: 2.0e-5}}
    lora:
      command: tune run lora_finetune_single_device --config config.yaml
      model:
        {<<: *model, _component_: torchtune.models.llama2.lora_llama2, lora_rank: 8,
         lora_alpha: 16, lora_attn_modules: [q_proj, v_proj], apply_lora_to_mlp: false}
      lr_scheduler:
        {_component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup,
         num_warmup_steps: 5}

llama-factory:
  package: llamafactory
  has_reader: true
  command: llamafactory-cli train config.yaml
  prepare: |
    import json, pathlib
    pathlib.Path("dataset_info.json").write_text(json.dumps({"rows": {"file_name": "data.json"}}))
  base:
    {model_name_or_path: ../bf16, stage: sft, do_train: true, finetuning_type: full, dataset: rows,
     dataset_dir: .., template: default, output_dir: out, per_device_train_batch_size: 2,
     learning_rate: 2.0e-5, max_steps: 60, report_to: none, use_cpu: true}
  cases:
    bf16-upcast: {bf16: true}
    pure-bf16: &pure
      {pure_bf16: true, command: "python {here}/allow_bf16.py llamafactory-cli train config.yaml"}
    pure-bf16-saved-in-fp32: {<<: *pure, model_name_or_path: ../fp32}
    lora: {finetuning_type: lora, bf16: true}
    lora-pure-bf16: {<<: *pure, finetuning_type: lora}
    stochastic: {<<: *pure, optim: adamw_torch_8bit, optim_args: bf16_stochastic_round=True}

axolotl:
  package: axolotl
  has_reader: true
  command: python {here}/allow_bf16.py axolotl train config.yaml --launcher python
  base:
    {base_model: ../bf16, datasets: [{path: ../data.json, ds_type: json, type: alpaca}],
     output_dir: out, sequence_len: 512, micro_batch_size: 2, gradient_accumulation_steps: 1,
     learning_rate: 2.0e-5, max_steps: 60, dataset_num_proc: 1, dataloader_num_workers: 0}
  cases:
    bf16: {bf16: true}
    auto: {bf16: auto}
    fp32: {bf16: false}
    kahan: {bf16: true, optimizer: optimi_adamw}
    lora: &lora  # the LoRA kernels, which are on by default, need a GPU
      {bf16: true, adapter: lora, lora_r: 8, lora_alpha: 16, lora_target_linear: true,
       lora_mlp_kernel: false, lora_qkv_kernel: false, lora_o_kernel: false}
    lora-bf16: {<<: *lora, peft_autocast_adapter_dtype: false}

litgpt:
  package: litgpt
  command: litgpt finetune_full --config config.yaml
  prepare: |
    import pathlib, shutil, litgpt, torch
    from litgpt.utils import save_config
    config = litgpt.Config(n_layer=1, n_head=2, n_embd=64, padded_vocab_size=128, block_size=512)
    folder = shutil.copytree("bf16", pathlib.Path("lit"), dirs_exist_ok=True)
    save_config(config, folder)
    torch.manual_seed(0)
    model = litgpt.GPT(config)
    model.apply(model._init_weights)
    torch.save(model.state_dict(), folder / "lit_model.pth")
  base:
    checkpoint_dir: ../lit
    data: {class_path: litgpt.data.JSON, init_args: {json_path: ../data.json, val_split_fraction: 0.05, num_workers: 0}}
    train: {global_batch_size: 2, micro_batch_size: 2, lr_warmup_steps: 5, epochs: 1, max_steps: 60}
    eval: {max_new_tokens: 1, final_validation: false}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 2.0e-5}}
  cases:
    bf16-true: {precision: bf16-true}
    bf16-mixed: {precision: bf16-mixed}

ms-swift:
  package: ms-swift
  command: swift sft config.yaml
  base:
    {model: ../bf16, model_type: llama, template: default, dataset: ../data.json, output_dir: out,
     torch_dtype: bfloat16, per_device_train_batch_size: 2, gradient_accumulation_steps: 1,
     learning_rate: 2.0e-5, max_steps: 60, report_to: none, use_cpu: true, use_hf: true,
     check_model: false, dataloader_num_workers: 0}
  cases:
    full: {tuner_type: full}
    lora: {tuner_type: lora}
