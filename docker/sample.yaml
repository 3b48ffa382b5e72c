# The image's sample job. The build writes Python's own code and reference prose beside it.
# A store that has this job refuses an edited file, so give an edited job another name.
name: sample
batch_size: 16
mode: pack
seq_len: 128
tokenizer: bytes
sources:
  code: {path: code.jsonl, weight: 3}
  prose: {path: prose.jsonl, weight: 1}
