# Nothing to tune: one pass over the starting model's right replies, less their waste. See docs/methods.md.
methods:
  - class_path: lit_reason.methods.prune.Prune
policy:
  name: hbx/JustRL-DeepSeek-1.5B
  lora_rank: 16
data:
  train: deepmath
  problems_per_prompt: 1
budget:
  tokens: follow
rollout:
  group_size: 2
  temperature: 0.7
loss:
  kl: 0
optim:
  prompts_per_update: 8
