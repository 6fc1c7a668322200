# BCR (arXiv 2604.02322): three problems share one prompt and one budget. Only accuracy and format are rewarded.
policy:
  name: hbx/JustRL-DeepSeek-1.5B
data:
  train: deepmath
  problems_per_prompt: 3
  prompts_per_step: 8
budget:
  tokens: 5120 # the paper gives Qwen3-4B-Thinking 8000; for another model try auto
rollout:
  group_size: 8
reward:
  format_weight: 0.1
loss:
  kl: 0.01
trainer:
  max_steps: 375 # the paper's 3,000 prompts
