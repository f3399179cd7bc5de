"""The `arpa` format: a back-off n-gram model, which speech decoders take into their beam."""
