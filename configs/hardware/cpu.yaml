# A small model on a CPU: LoRA, small steps and short replies. Name it after the method, whose steps it shrinks.
policy:
  lora_rank: 16
  activation_checkpointing: false
data:
  prompts_per_step: 4
budget:
  eval_tokens: 512
optim:
  micro_batch_tokens: 1024
trainer:
  accelerator: cpu
