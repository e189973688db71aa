# These start the real SGLang, which needs an environment of its own: `make test-sglang`.
collect_ignore = ["real"]
