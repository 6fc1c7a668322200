# Train a LoRA adapter. The reference is the same weights with the adapter off, so it costs no memory.
policy:
  lora_rank: 16
