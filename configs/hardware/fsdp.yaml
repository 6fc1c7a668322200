# Shard weights, gradients, optimiser state and the reference over every GPU, with FSDP2. Combines with lora and qlora.
trainer:
  strategy: fsdp
