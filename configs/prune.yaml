# One pass over the starting model's right replies, less their waste. Name it after `cpu`. See docs/methods.md.
methods:
  - class_path: lit_reason.methods.prune.Prune
policy:
  lora_rank: 16 # the rate below is an adapter's
data:
  problems_per_prompt: 1
  prompts_per_step: 256
budget:
  tokens: follow
rollout:
  group_size: 2
  temperature: 0.7
loss:
  kl: 0
optim:
  lr: 4.0e-4
  prompts_per_update: 8
trainer:
  max_steps: 1
