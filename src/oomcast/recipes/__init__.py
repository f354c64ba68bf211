"""The scripts that oomcast launches: the job of `plan --model`, and `scan`'s tokenizer."""
