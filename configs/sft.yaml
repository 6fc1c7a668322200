# Fine-tune on the right ones among stored replies. Add --data.train, a file with a column of replies. See docs/methods.md.
methods:
  - class_path: lit_reason.methods.sft.SFT
data:
  problems_per_prompt: 1
budget:
  tokens: follow # nothing is sampled, so nothing needs measuring
optim:
  lr: 1.0e-5
trainer:
  max_steps: 200
