# A mixture of text that this repository has. Paths are relative to this file.
# The files are pinned when the job is first served: to pick up edits, delete the job.
name: example
batch_size: 16
mode: pack
repack: true
seq_len: 128
tokenizer: bytes
sources:
  docs: {path: ../docs/*.md, text_unit: paragraph, weight: 3}
  readme: {path: ../README.md, text_unit: file, weight: 1}
