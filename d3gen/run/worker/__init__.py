"""The process that decodes: one per rank."""
