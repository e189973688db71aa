"""One reader for each input format. Each yields rows with their locations."""
