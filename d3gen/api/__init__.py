"""The Python interface: `d3gen.generate`, and a run as tables and in notebooks. See docs/python.md."""
