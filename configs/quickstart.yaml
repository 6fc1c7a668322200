# BCR with LoRA on a 135M model and generated word problems: minutes on two CPU cores.
policy:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
  activation_checkpointing: false
data:
  train: generated
  val: generated[:96]
  problems_per_prompt: 2
  prompts_per_step: 3
prompt:
  # So small a model rarely keeps the format without an example, and it copies this one's wordy manner.
  example:
    - question: Tom has 7 kites and buys 5 more. How many kites does Tom have now?
      solution: Tom starts with 7 kites. Then he buys 5 more, so we add. 7 + 5 = 12. So Tom has 12 kites now.
      answer: "12"
    - question: Mia has 15 plums and gives away 6. How many plums does Mia have left?
      solution: Mia starts with 15 plums. Then she gives away 6, so we subtract. 15 - 6 = 9. So Mia has 9 plums left.
      answer: "9"
budget:
  tokens: auto
  tighten: true
  eval_tokens: 192
  calibration_prompts: 12
rollout:
  group_size: 8
reward:
  format_weight: 0.25
  format_needs_accuracy: true
optim:
  lr: 1.0e-3
  micro_batch_tokens: 2560
trainer:
  max_steps: 20
