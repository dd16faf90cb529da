# Afterwards, 'ftpipe eval RUN' scores the final numbers of base and tuned model.
about:
  purpose: Worked arithmetic, Phi-4 mini with LoRA on GSM8K
  memory: 12 GB

defaults:
  - override /data: gsm8k

model:
  name: microsoft/Phi-4-mini-instruct

train:
  batch_size: 16
