"""A run directory in the formats that trainers read. docs/exports.md describes each."""
