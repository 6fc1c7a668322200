# Plain GRPO, BCR's baseline: one problem a prompt, and a budget that rarely binds.
policy:
  name: hbx/JustRL-DeepSeek-1.5B
data:
  train: deepmath
  problems_per_prompt: 1
  prompts_per_step: 24 # as many problems a step as bcr
budget:
  tokens: 16384
rollout:
  group_size: 8
reward:
  format_weight: 0.1
loss:
  kl: 0.01
trainer:
  max_steps: 375
