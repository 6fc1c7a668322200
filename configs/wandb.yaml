# Log to Weights & Biases as well. Without a login it logs offline, into the run folder.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
