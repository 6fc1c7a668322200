# LoRA on frozen 4-bit (NF4) weights. --optim.eight_bit=true saves a little more, and --sampler.merge=false much more.
policy:
  lora_rank: 16
  nf4: true
